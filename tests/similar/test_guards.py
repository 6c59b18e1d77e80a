"""The differences in wording that rule an earlier answer out."""

import pytest

from fallback_ladder.rungs.protocols.chat import CHAT
from fallback_ladder.rungs.protocols.prefill import PREFILLED_CHAT
from fallback_ladder.rungs.protocols.text import TEXT
from fallback_ladder.rungs.similar.guards import allows, contradict, facts_of, marks_of
from fallback_ladder.rungs.similar.question import context_key, is_question, text_of

KEY = b"key"
USER = {"role": "user", "content": "Where is it?"}


def may_answer(earlier, new, answer="Look in the app."):
    return allows(marks_of(KEY, earlier, answer), marks_of(KEY, new))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Where is order 1234?", "Where is order 1243?"),
        ("Where is order 1234?", "Where is my order?"),
        ("Move it from 1 to 2", "Move it from 2 to 1"),
        ("Is -5 too cold?", "Is 5 too cold?"),
        ("Take 1.5 mg?", "Take 15 mg?"),
        ("Take .5 mg?", "Take 5 mg?"),
        ("What is 6 + 3?", "What is 6 * 3?"),
        ("Send $20", "Send €20"),
        ("Book two seats", "Book three seats"),
        ("Book one seat", "Book a seat"),
        ("Are you open on monday?", "Are you open on sunday?"),
        ("订单1234在哪里", "订单1243在哪里"),
        ("Status of ticket AB-12", "Status of ticket BA-12"),
        ("Find booking QXZPLM", "Find booking QXZPML"),
        ("Write to ann@one.example", "Write to ann@two.example"),
        ("What does read_file do?", "What does read_line do?"),
        ("What does getName return?", "What does getNames return?"),
        ("What does `ls` do?", "What does `ps` do?"),
        ("Should I pass --force?", "Should I pass --quiet?"),
        ("Explain /etc/hosts", "Explain /etc/group"),
        ("Sort a list in c++", "Sort a list in c#"),
        ("What is in plan A?", "What is in plan B?"),
        ("Do you ship to Austria?", "Do you ship to Australia?"),
        ("Lock my door", "Do not lock my door"),
        ("Lock my door", "Don\u2019t lock my door"),
        ("lock my door", "dont lock my door"),
        ("Lock my door", "Never lock my door"),
        ("Tea with milk", "Tea without milk"),
        ("Lock my door", "Unlock my door"),
        ("Do not lock my door", "Do not unlock my door"),
        ("How do I enable alerts?", "How do I disable alerts?"),
        ("Turn the alarm on", "Turn the alarm off"),
        ("Pause my plan, do not cancel it", "Cancel my plan, do not pause it"),
        ("Die Tür abschließen", "Die Tür nicht abschließen"),
    ],
)
def test_numbers_identifiers_and_negation_must_match(one, other):
    assert not may_answer(one, other)
    assert not may_answer(other, one)
    assert may_answer(one, one)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Where is order 1234?", "Can you track order 1234 for me"),
        ("My parcel hasn't come.", "I have not got my parcel"),
        ("How do I get a new one?", "How can I replace it?"),
        ("Reset my PIN", "how do i reset my pin"),
        ("Is there a top-up fee?", "Is there a fee to top up?"),
    ],
)
def test_a_rewording_passes(one, other):
    assert may_answer(one, other)
    assert may_answer(other, one)


@pytest.mark.parametrize(
    ("earlier", "answer"),
    [
        ("Alice here. Where is my parcel?", "Alice, it is on its way."),
        ("where is my parcel, thanks, alice", "Hi Alice, it is on its way."),
        ("where is the parcel for alice", "Alice's parcel is on its way."),
        ("my name is alice, where is my parcel", "hi alice, it is on its way"),
        ("where is the parcel for will", "It is labelled `Will`."),
        ("where is the parcel for 李明", "李明, it is on its way."),
    ],
)
def test_an_answer_may_not_repeat_a_name_that_only_the_earlier_question_had(earlier, answer):
    assert not may_answer(earlier, "where is my parcel?", answer)
    assert may_answer(earlier, "where is my parcel?", "Your parcel is on its way.")
    assert may_answer(earlier, f"{earlier} please", answer)


def test_hashes_depend_on_the_key():
    one, other = (marks_of(key, "Where is order 1234?") for key in (b"one", b"two"))
    assert one.wording != other.wording
    assert one.signature != other.signature
    assert one.words != other.words


@pytest.mark.parametrize(
    ("one", "other", "do"),
    [
        ("The fee is $5.", "The fee is $9.", True),
        ("Yes, you can return it.", "No, you can't return it.", True),
        ("It takes 3 days.", "It takes 3 days, or 1 by air.", False),
        ("1. Open it.\n2. Wait 5 minutes.", "Wait 5 minutes, at 40 degrees.", False),
    ],
)
def test_answers_that_state_different_facts_contradict(one, other, do):
    assert contradict(facts_of(KEY, one), facts_of(KEY, other)) is do


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"n": 2},
        {"logprobs": True},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}, USER]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hear"}, {"type": "input_audio"}]}]},
        {"messages": [{"role": "tool", "content": "3"}, USER]},
        {"messages": [USER, {"role": "assistant", "content": "It is"}]},
        {"messages": [{"role": "user", "content": "long " * 300}]},
    ],
)
def test_only_a_plain_short_question_qualifies(fields):
    assert is_question(CHAT.read({"messages": [USER]}))
    assert not is_question(CHAT.read({"messages": [USER]} | fields))


def test_a_prefill_and_a_text_completion_do_not_qualify():
    begun = {"messages": [USER, {"role": "assistant", "content": "It is"}], "continue_final_message": True}
    assert not is_question(PREFILLED_CHAT.read(begun))
    assert not is_question(TEXT.read({"prompt": "Where is it?"}))


def test_everything_but_the_last_message_is_context():
    def key(secret="", model="m", tenant="one", before=(), last=USER, **options):
        return context_key(secret, model, tenant, "chat", {"messages": [*before, last], **options})

    assert key() == key(last=USER | {"content": "Another?"}, stream=True)
    system, turn = [{"role": "system", "content": "Be brief."}], [USER, {"role": "assistant", "content": "Here."}]
    others = [key("s"), key(model="n"), key(tenant="two"), key(before=system), key(before=turn), key(temperature=1)]
    assert len({key(), key(last=USER | {"name": "ann"}), *others}) == 8


def test_only_a_complete_text_answer_is_learned():
    def answer(finish="stop", **message):
        return {"choices": [{"finish_reason": finish, "message": {"content": "Here."} | message}]}

    assert text_of(answer()) == "Here."
    assert not any(map(text_of, (answer("length"), answer(content=" "), answer(tool_calls=[{}]), answer(refusal="No"))))
