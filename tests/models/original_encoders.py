"""Write original_encoders.json: what the original models give, in float32. Needs PyTorch and transformers."""

import base64
import json
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = {
    "question": "How do I reset my password?",
    "word": "cat",
    "empty": "",
    "longer than the model reads": " ".join(f"Ship {n} left the harbour with {n * 7} crates." for n in range(60)),
    "accents": "Café déjà vu: İstanbul, Straße, Tiếng Việt, ΟΔΟΣ, e\u0301",
    "Chinese": "北京是中国的首都。天气很好",
    "Japanese": "日本語のテキストがあります。パスワード",
    "Korean": "한국어 문장입니다",
    "Tamil and Hindi": "கொண்டு नमस्ते दुनिया",
    "odd spaces": "  a\u00a0b\t\tc\u200bd\r\n\x0b e\x85f \u3000 g\x00h  ",
    "symbols": "5€ ©x 😀hi a→b [SEP] <b>&amp;",
    "long word": "see " + "a" * 120,
    "code": "def f(x):\n    return {x: [1, 2.5e-3]}",
}
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "한국어 문장입니다",
    "About two million people live in Paris.",
]

with torch.no_grad():
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
    embeddings = {}
    for name, text in TEXTS.items():
        states = model(**tokenizer([text], truncation=True, max_length=256, return_tensors="pt")).last_hidden_state
        vector = torch.nn.functional.normalize(states.mean(1))[0].numpy()
        embeddings[name] = {"text": text, "float16": base64.b64encode(vector.astype("<f2")).decode()}
    pairs = AutoTokenizer.from_pretrained(RERANKER)([QUERY] * 4, DOCUMENTS, padding=True, return_tensors="pt")
    scores = AutoModelForSequenceClassification.from_pretrained(RERANKER)(**pairs).logits[:, 0].tolist()
found = {"embeddings": embeddings, "rerank": {"query": QUERY, "documents": DOCUMENTS, "scores": scores}}
Path(__file__).with_suffix(".json").write_text(json.dumps(found, indent=1) + "\n")
