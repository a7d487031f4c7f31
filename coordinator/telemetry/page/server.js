// Requests to the server that sent this page, with its key if it has one.

// The page is PREFIX/ui or PREFIX/ui/, whatever a proxy puts in front.
const ROOT = location.origin + location.pathname.replace(/ui\/?$/, "");
const POLL_TIMEOUT_MS = 5000;

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A browser may forbid storage; then the key lasts until the page is loaded again.
const apiKey = {
  text: "",
  load() {
    try {
      this.text = sessionStorage.getItem(ROOT) ?? "";
    } catch {}
  },
  save(text) {
    this.text = text;
    try {
      sessionStorage.setItem(ROOT, text);
    } catch {}
  },
};

// A header's characters stand for bytes.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function ask(path, { body, signal = AbortSignal.timeout(POLL_TIMEOUT_MS) } = {}) {
  // This shows the server that the page is its own, even behind a proxy that rewrites Host.
  const headers = { "X-Trireme-Page": "1" };
  if (apiKey.text) headers.Authorization = `Bearer ${asHeader(apiKey.text)}`;
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const reply = await fetch(ROOT + path, { method, headers, body: JSON.stringify(body), signal, cache: "no-store" });
  if (reply.ok) return reply;
  const said = await reply.json().catch(() => ({}));
  throw new Refusal(reply.status, said.error?.message ?? `the server answered ${reply.status}`);
}

// The parsed events of a stream.
async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Refusal(500, data.error.message);
      yield data;
    }
  }
  throw new Refusal(500, "the reply broke off");
}

// Each metric's samples, summed over their labels.
function parseMetrics(text) {
  const sums = {};
  for (const line of text.split("\n")) {
    const name = line.match(/^[\w:]+/)?.[0];
    if (name) sums[name] = (sums[name] ?? 0) + Number(line.slice(line.lastIndexOf(" ")));
  }
  return sums;
}
