// Polls the status and draws it. Every string from the router becomes a text node, never markup.

const POLL_MS = 1000;
const STALE_MS = 4000;
const TIMEOUT_MS = 10000;
const KEY = "fallback-ladder-key";
const MARKS = { up: "●", recovering: "◐", draining: "○", down: "✕", full: "▲", degraded: "▼", alert: "!" };
const $ = (selector) => document.querySelector(selector);

// Elements

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value) element.setAttribute(name, value);
  element.append(...children.flat().map((child) => child || "")); // an absent part keeps its place, for `patch`
  return element;
}

const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that a selection, a scroll position or an open list survives each poll.
function patch(old, fresh) {
  const children = [...fresh.childNodes];
  children.forEach((child, index) => {
    const before = old.childNodes[index];
    if (!before) return old.append(child);
    if (before.nodeName !== child.nodeName) return before.replaceWith(child);
    if (child.nodeType === Node.TEXT_NODE) return before.data !== child.data && (before.data = child.data);
    for (const name of before.getAttributeNames()) {
      if (name !== "open" && !child.hasAttribute(name)) before.removeAttribute(name);
    }
    for (const { name, value } of child.attributes) before.setAttribute(name, value);
    patch(before, child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

const show = (selector, ...children) => patch($(selector), h("div", {}, ...children));

// Words

function duration(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  const hours = Math.floor(whole / 3600);
  const parts = [[hours, "h"], [Math.floor(whole / 60) % 60, "min"], [hours ? 0 : whole % 60, "s"]];
  return parts.filter(([amount]) => amount).map((part) => part.join(" ")).join(" ") || "0 s";
}

function moment(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  const day = date.toDateString() === new Date().toDateString() ? {} : { dateStyle: "medium" };
  return date.toLocaleString([], { ...day, timeStyle: "medium", hourCycle: "h23" });
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => (share === null ? "–" : share > 0 && share < 0.01 ? "<1%" : `${Math.round(share * 100)}%`);
const latency = (seconds) => (seconds === null ? "–" : seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);
const load = ({ in_flight, limit }) => (limit ? `${in_flight} of ${limit}` : `${in_flight}`);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const isSimulated = (rung) => rung.endpoints.some((endpoint) => endpoint.simulated);
const lately = ({ traffic }) => sum(traffic.unanswered.slice(-60 / traffic.step_seconds));
const drainEnd = (drain, now) => (drain.until ? `for another ${duration(drain.until - now)}` : "until undone");

// The rungs above the one that is serving: all of them, if none is.
function passedOver(ladder) {
  const index = ladder.rungs.findIndex((rung) => rung.name === ladder.rung);
  return index < 0 ? ladder.rungs : ladder.rungs.slice(0, index);
}

function why(ladder) {
  const serving = ladder.rungs.find((rung) => rung.name === ladder.rung);
  const [top, ...others] = passedOver(ladder);
  return [
    top && `${top.name} is ${top.state}${top.cause ? ` (${top.cause})` : ""}: ${top.reason}`,
    others.map((rung) => `${rung.name} is ${rung.state}`).join(", "),
    !top && !serving.full && "It is the top rung",
    serving?.state === "recovering" && `${serving.name} is still recovering, and no server is up`,
    serving?.full && `${serving.name} is full, so new requests go elsewhere or wait`,
    ladder.waiting && `${count(ladder.waiting, "request")} waiting for room`,
    lately(ladder) && `${count(lately(ladder), "request")} unanswered in the last minute`,
  ];
}

function climb(ladder, drains, now) {
  const better = ladder.rungs.filter((rung) => passedOver(ladder).includes(rung) || rung.name === ladder.rung);
  const rising = better.find((rung) => rung.promotion);
  if (rising) return `To ${rising.name} in about ${duration(rising.promotion.seconds)}`;
  const [top] = passedOver(ladder);
  if (!top) return "–";
  if (top.state !== "draining") return `When ${top.name} answers again and passes its streak of probes`;
  const drain = drains.find((each) => each.rung === top.name);
  if (drain?.until) return `When the drain of ${top.name} ends, in ${duration(drain.until - now)}`;
  return `When ${top.name} is put back in service`;
}

// Parts of the page

const state = (name, text = name) =>
  h("span", { class: `state ${name}` }, h("span", { "aria-hidden": "true" }, `${MARKS[name] ?? ""} `), text);
const figure = (name, ...value) => h("div", {}, h("dt", {}, name), h("dd", {}, ...value));
const meter = (fraction) =>
  svg("svg", { class: "meter", "aria-hidden": "true" }, svg("rect", { width: `${Math.min(fraction, 1) * 100}%`, height: "100%" }));

// Each rung has a strip of its own, all to one scale, so traffic is seen to fall and climb with no legend.
function strip(counts, peak, minutes) {
  const bars = counts.map((value, step) => (value ? `M${step} 100h.82v-${Math.max((value / peak) * 100, 4)}h-.82z` : ""));
  const label = `${count(sum(counts), "request")} in the last ${minutes} minutes`;
  const frame = { class: "strip", role: "img", viewBox: `0 0 ${counts.length} 100`, preserveAspectRatio: "none" };
  return svg("svg", frame, svg("title", {}, label), svg("path", { d: bars.join("") }));
}

function servers(rung) {
  const facts = (endpoint) =>
    [endpoint.model, endpoint.simulated ? "simulated" : endpoint.engine, endpoint.name ?? endpoint.url].filter(Boolean).join(" · ");
  if (rung.endpoints.length < 2) {
    const floor = { cache: "earlier answers", static: "a fixed reply" }[rung.kind];
    return h("p", { class: "soft small" }, floor ?? rung.endpoints.map(facts));
  }
  const up = rung.endpoints.filter((endpoint) => endpoint.state === "up").length;
  const item = (endpoint) =>
    h("li", {}, state(endpoint.state), endpoint.full && state("full"), ` ${load(endpoint)} in flight`,
      h("p", {}, facts(endpoint)), h("p", {}, endpoint.reason));
  return h("details", { class: "soft small" },
    h("summary", {}, `${up} of ${rung.endpoints.length} ${isSimulated(rung) ? "simulated " : ""}servers up`),
    h("ul", {}, rung.endpoints.map(item)));
}

function rungRow(rung, ladder, traffic) {
  const { promotion } = rung;
  const isServing = rung.name === ladder.rung;
  const isLastGood = rung.name === ladder.degraded_below && rung !== ladder.rungs.at(-1);
  const isModel = !["cache", "similar", "static"].includes(rung.kind);
  return h("li", { class: `rung ${rung.state} ${isLastGood ? "last-good" : ""}`, "data-rung": rung.name, "aria-current": isServing },
    h("div", { class: "rail" }),
    h("div", { class: "who" },
      h("h3", {}, rung.name), " ", state(rung.state), " ", rung.full && state("full"), " ", isServing && h("span", { class: "here" }, "serving"),
      servers(rung),
      rung.reason && !promotion && h("p", {}, rung.reason),
      rung.notice && rung.notice !== rung.reason && h("p", {}, rung.notice),
      promotion && h("p", { class: "promotion" },
        `${promotion.streak} of ${promotion.needed} good probes, up in about ${duration(promotion.seconds)}`,
        meter(promotion.streak / promotion.needed))),
    h("dl", { class: "figures" },
      figure("Share, 1 min", percent(rung.share), meter(rung.share ?? 0)),
      isModel && figure("In flight", load(rung), rung.limit && meter(rung.in_flight / rung.limit)),
      isModel && figure("First token", latency(rung.first_token_seconds))),
    h("div", { class: "traffic" }, traffic(ladder.traffic.rungs[rung.name])));
}

function rungRows(ladder) {
  const { rungs, unanswered, step_seconds } = ladder.traffic;
  const peak = Math.max(...Object.values(rungs).flat(), ...unanswered);
  const minutes = (unanswered.length * step_seconds) / 60;
  const traffic = (counts) => strip(counts, peak, minutes);
  const scale = peak ? `tallest bar: ${+(peak / step_seconds).toFixed(1)} req/s` : "no requests";
  return h("ol", {},
    ladder.rungs.map((rung) => rungRow(rung, ladder, traffic)),
    h("li", { class: "rung ground" },
      h("div", { class: "rail" }),
      h("div", { class: "who" }, h("h3", {}, "Unanswered"), h("p", { class: "soft small" }, "refused, or broken in mid-stream")),
      h("dl", { class: "figures" }, figure(`Last ${minutes} min`, sum(unanswered).toLocaleString("en"))),
      h("div", { class: "traffic" }, traffic(unanswered),
        h("p", { class: "axis soft small" }, [`${minutes} min ago`, scale, "now"].map((text) => h("span", {}, text))))));
}

function answers(ladder, drains, now) {
  const { degraded, degraded_seconds: seconds, max_degraded_seconds: limit } = ladder;
  const alert = ladder.alert ? "alert raised" : limit !== null && `alert at ${duration(limit)}`;
  return h("dl", { class: `answers ${ladder.alert ? "alert" : "degraded"}` },
    figure("Serving from", h("p", { class: "big" }, ladder.rung ?? "nothing")),
    figure("Why", why(ladder).map((line) => line && h("p", {}, line))),
    figure("Climbs back", climb(ladder, drains, now)),
    degraded
      ? figure("Degraded for", h("p", { class: "big" }, duration(seconds)), limit && meter(seconds / limit), h("p", { class: "soft small" }, alert))
      : figure("Degraded for", "–"));
}

function tenants({ tenants: all }) {
  if (!all.length) return null;
  const tokens = sum(all.map((tenant) => tenant.last_minute.tokens));
  const titles = ["Tenant", "Priority", "Share", "In flight", "Waiting", "Answered", "Unanswered", "Yields", "Tokens"];
  const row = ({ name, priority, share, in_flight, max_concurrency: limit, waiting, last_minute: recent }) => {
    const counts = [waiting, recent.answered, recent.unanswered, recent.yields].map((number) => number.toLocaleString("en"));
    const cells = [priority, `${share}`, load({ in_flight, limit }), ...counts, percent(tokens ? recent.tokens / tokens : null)];
    return h("tr", {}, h("th", { scope: "row" }, name), cells.map((cell) => h("td", {}, cell)));
  };
  return h("div", { class: "tenants", tabindex: "0" },
    h("table", {},
      h("caption", {}, h("b", {}, "Tenants"), h("span", { class: "soft small" }, " The last four columns cover a minute.")),
      h("thead", { class: "soft small" }, h("tr", {}, titles.map((title) => h("th", { scope: "col" }, title)))),
      h("tbody", {}, all.map(row))));
}

function events(ladder) {
  const verbs = { up: "climbed to", down: "fell to" };
  const item = (event) =>
    h("li", {}, h("span", { class: "soft" }, moment(event.time)),
      h("span", {}, h("b", {}, event.rung), ` ${verbs[event.to] ?? "began"} `, state(event.to),
        event.reason && h("span", { class: "soft" }, ` – ${event.reason}`)));
  return h("div", { class: "events" }, h("h3", {}, "Falls and climbs"),
    ladder.events.length ? h("ol", { tabindex: "0" }, ladder.events.toReversed().map(item)) : h("p", { class: "soft" }, "None yet."));
}

function verdict(ladder) {
  if (ladder.alert) return state("alert", "degraded too long");
  if (ladder.degraded) return state("degraded");
  return lately(ladder) ? state("alert", "requests unanswered") : state("up", "healthy");
}

function ladderSection([name, ladder], status) {
  const drains = status.drains.filter((drain) => drain.ladder === name);
  return h("section", { "aria-label": name },
    h("h2", {}, name, " ", verdict(ladder)), answers(ladder, drains, status.time), rungRows(ladder), tenants(ladder), events(ladder));
}

function notices(status) {
  const notice = (tone, lead, text) => h("p", { class: `notice ${tone}` }, h("b", {}, lead), ` ${text}`);
  const rungs = Object.values(status.ladders).flatMap((ladder) => ladder.rungs);
  const simulated = [...new Set(rungs.filter(isSimulated).map((rung) => rung.name))];
  return h("div", {},
    simulated.length && notice("", "Simulated servers:", `${simulated.join(", ")}. Their figures come from no real GPU.`),
    status.config.refused && notice("alert", "The ladder file was refused.", `The last good one is still in use.\n${status.config.refused}`),
    status.draining && notice("alert", "This router is shutting down.", "It takes no new requests."),
    status.drains.map((drain) =>
      notice("draining", "Drained:", `${drain.ladder}/${drain.rung}${drain.endpoint ? ` at ${drain.endpoint}` : ""}, ${drainEnd(drain, status.time)}.`)));
}

// Polling

let latest = null; // the last status, and when it arrived
let trouble = null; // why the last poll failed
let askedAt = Date.now();
let key = storage((store) => store.getItem(KEY));
let timer;

// A browser may forbid storage, and then the key lasts until the page is reloaded.
function storage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function draw(status) {
  const ladders = Object.entries(status.ladders);
  show("main", notices(status), ladders.map((entry) => ladderSection(entry, status)));
  latest = { status, at: Date.now() };
}

function drawFreshness() {
  const age = Date.now() - (latest?.at ?? askedAt);
  const isStale = $("#login").hidden && (trouble !== null || age > STALE_MS);
  const problem = trouble ?? "The router has not answered.";
  $("#stale").hidden = !isStale;
  show("#stale", isStale && (latest ? `Stale: this is how things stood at ${moment(latest.at / 1000)}. ${problem}` : problem));
  const status = latest?.status;
  const freshness = isStale ? `${duration(age / 1000)} old` : "live";
  show("#about", status && [status.config.file, status.isolated ? "this replica alone: it has lost touch with the others" : count(status.replicas, "replica"), freshness].filter(Boolean).join(" · "));
  const summary = Object.entries(status?.ladders ?? {}).map(([name, { rung, degraded }]) => `${degraded ? "▼ " : ""}${name}: ${rung ?? "nothing"}`);
  document.title = [isStale ? "Stale" : summary.join(", "), "Fallback Ladder"].filter(Boolean).join(" · ");
}

function useKey(value) {
  key = value;
  storage((store) => (value ? store.setItem(KEY, value) : store.removeItem(KEY)));
}

function askForKey(refusal) {
  clearTimeout(timer);
  useKey(null);
  latest = trouble = null;
  show("main");
  show("#refusal", refusal);
  $("#login").hidden = false;
  $("#forget").hidden = true;
  $("#key").focus();
  drawFreshness();
}

async function poll() {
  try {
    // The address is relative, for a router behind a path prefix.
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch("ladder/status", { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    const body = await response.json().catch(() => null);
    if (["invalid_api_key", "admin_required"].includes(body?.error?.code)) return askForKey(key && body.error.message);
    trouble = body?.ladders ? null : (body?.error?.message ?? `The answer was not a status (HTTP ${response.status}).`);
    if (!trouble) draw(body);
  } catch {
    trouble = "The router cannot be reached.";
  }
  $("#forget").hidden = !key;
  drawFreshness();
  timer = setTimeout(poll, POLL_MS);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = $("#key").value.trim();
  $("#key").value = "";
  if (!/^[ -~]+$/.test(typed)) return askForKey("A key holds only printable ASCII characters.");
  useKey(typed);
  $("#login").hidden = true;
  askedAt = Date.now();
  poll();
});
$("#forget").addEventListener("click", () => {
  useKey(null);
  location.reload();
});
setInterval(drawFreshness, POLL_MS);
poll();
