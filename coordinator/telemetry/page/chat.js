// The box in which to try the model. Its mode follows what the model can do.

// One answer as it grows.
class Answer {
  constructor() {
    const parts = ["reasoning", "text", "error", "note"].map((name) => (this[name] = element("p", name)));
    this.node = element("div", "message reply", ...parts);
    this.note.textContent = "…";
    this.said = { reasoning: "", text: "" };
    this.startedAt = performance.now();
  }

  // Once for each frame: a layout for each token would freeze the page under a fast model.
  draw() {
    this.frame = undefined;
    for (const [name, text] of Object.entries(this.said)) {
      const node = this[name].firstChild;
      if (node) node.appendData(text.slice(node.length));
      else if (text) this[name].append(text);
    }
  }

  async read(reply) {
    const body = await reply.json();
    this.summary = joined(plural(body.usage.total_tokens, "token"), `${figure(performance.now() - this.startedAt)} ms`);
    return body;
  }

  async follow(reply) {
    let firstAt, finish;
    for await (const { choices, usage } of eventsOf(reply)) {
      firstAt ??= performance.now();
      for (const { delta, text, finish_reason } of choices) {
        this.said.reasoning += delta?.reasoning ?? "";
        this.said.text += delta?.content ?? text ?? "";
        this.frame ??= requestAnimationFrame(() => keepAtBottom(() => this.draw()));
        finish = finish_reason;
      }
      if (!usage || !finish) continue;
      const rate = (1000 * (usage.completion_tokens - 1)) / (performance.now() - firstAt);
      this.summary = joined(
        plural(usage.completion_tokens, "token"),
        `first after ${figure(firstAt - this.startedAt)} ms`,
        rate > 0 && Number.isFinite(rate) && `${figure(rate)} tokens/s`,
        finish === "length" && "cut at the limit",
      );
    }
  }
}

function keepAtBottom(change) {
  const list = byId("messages");
  const atBottom = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  change();
  if (atBottom) list.scrollTop = list.scrollHeight;
}

class Chat {
  constructor() {
    this.history = [];
    this.running = null; // an AbortController
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.running) this.send();
    });
    byId("send").addEventListener("click", (event) => {
      if (!this.running) return;
      event.preventDefault();
      this.running.abort();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    });
    document.addEventListener("keydown", (event) => event.key === "Escape" && this.running?.abort());
    byId("clear").addEventListener("click", () => this.clear());
    byId("model").addEventListener("focus", () => this.listModels());
  }

  adapt(model) {
    const mode = modeOf(model);
    if (mode === this.mode) return;
    this.mode = mode;
    this.clear();
    setText(byId("chat-title"), mode.title);
    byId("messages").dataset.hint = mode.hint;
    byId("prompt").placeholder = mode.placeholder;
    byId("prompt").disabled = byId("send").disabled = !mode.run;
    for (const label of document.querySelectorAll(".generating")) label.hidden = !mode.generates;
  }

  // Adapters come and go. The old list stays if the server does not answer.
  async listModels() {
    const list = await ask("v1/models").then((reply) => reply.json()).catch(() => null);
    const select = byId("model");
    const names = list?.data.map((model) => model.id);
    if (!names || names.join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
    const chosen = select.value;
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }

  clear() {
    this.running?.abort();
    this.history = [];
    byId("messages").replaceChildren();
  }

  setRunning(controller) {
    this.running = controller;
    setText(byId("send"), controller ? "Stop" : "Send");
    byId("messages").ariaBusy = Boolean(controller);
  }

  async send() {
    const text = byId("prompt").value;
    if (!text.trim()) return;
    const { history } = this;
    const answer = new Answer();
    byId("prompt").value = "";
    byId("messages").append(element("div", "message user", element("p", "", text)), answer.node);
    byId("messages").scrollTop = byId("messages").scrollHeight;

    this.setRunning(new AbortController());
    const { signal } = this.running;
    const post = (path, body) => ask(path, { body: { model: byId("model").value, ...body }, signal });
    const failure = await this.mode.run(text, history, answer, post).then(() => null, (error) => error);
    this.setRunning(null);
    keepAtBottom(() => {
      answer.draw();
      answer.note.textContent = signal.aborted ? "Stopped" : (answer.summary ?? "");
      if (failure && !signal.aborted)
        answer.error.textContent = failure instanceof Refusal ? capitalized(failure.message) : "The server cannot be reached.";
    });

    // A turn without an answer is left out, since templates want the roles to take turns.
    if (answer.said.text) history.push({ text, answer });
    else if (failure && !signal.aborted) byId("prompt").value ||= text;
  }
}
