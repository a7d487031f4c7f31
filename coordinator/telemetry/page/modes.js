// What the box does with a text, for each kind of model.

const SHOWN_VALUES = 6;

function samplingFields() {
  const numberIn = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const streamed = { stream: true, stream_options: { include_usage: true } };
  return { ...streamed, temperature: numberIn("temperature"), max_tokens: numberIn("max-tokens") };
}

const dot = (left, right) => left.reduce((sum, value, index) => sum + value * right[index], 0);
const cosine = (left, right) => dot(left, right) / Math.sqrt(dot(left, left) * dot(right, right));

function spellVector(values) {
  const shown = values.slice(0, SHOWN_VALUES).map((value) => value.toFixed(3));
  return `[${[...shown, ...(values.length > SHOWN_VALUES ? ["…"] : [])].join(", ")}]`;
}

// `run` takes the text, the earlier turns, the answer to fill, and a function that posts a body to a route.
// A turn has its `text`, and the `answer` to it.
const MODES = {
  chat: {
    title: "Chat",
    hint: "Ask the model something. Enter sends, and Esc stops.",
    placeholder: "Message",
    generates: true,
    async run(content, history, answer, post) {
      const earlier = history.flatMap((turn) => [
        { role: "user", content: turn.text },
        { role: "assistant", content: turn.answer.said.text },
      ]);
      const messages = [...earlier, { role: "user", content }];
      await answer.follow(await post("v1/chat/completions", { messages, ...samplingFields() }));
    },
  },
  complete: {
    title: "Complete",
    hint: "This model has no chat template, so it goes on from the text that you give it.",
    placeholder: "The start of a text",
    generates: true,
    async run(prompt, _, answer, post) {
      await answer.follow(await post("v1/completions", { prompt, ...samplingFields() }));
    },
  },
  embed: {
    title: "Embed",
    hint: "This model makes vectors. Send it several texts to see how alike they are.",
    placeholder: "A text",
    async run(input, history, answer, post) {
      const { data } = (await answer.read(await post("pooling", { input }))).data[0];
      if (Array.isArray(data[0])) {
        answer.said.text = data.map(spellVector).join("\n");
        return;
      }
      answer.vector = data;
      const likeness = (turn) => `${cosine(data, turn.answer.vector).toFixed(3)} to “${turn.text}”`;
      const similarities = history.length ? ["\nCosine similarity:", ...history.map(likeness)] : [];
      answer.said.text = [`${plural(data.length, "dimension")}: ${spellVector(data)}`, ...similarities].join("\n");
    },
  },
  rank: {
    title: "Rank",
    hint: "This model ranks documents. Write a query, and then one document on each line. Shift+Enter starts a line.",
    placeholder: "Query\nDocuments",
    async run(text, _, answer, post) {
      const [query, ...documents] = text.split("\n").filter((line) => line.trim());
      if (documents.length === 0) throw new Refusal(400, "add a document on a line of its own, after the query");
      const { results } = await answer.read(await post("rerank", { query, documents }));
      answer.said.text = results.map((one) => `${one.relevance_score.toFixed(3)}  ${documents[one.index]}`).join("\n");
    },
  },
  classify: {
    title: "Classify",
    hint: "This model gives a text a label.",
    placeholder: "A text",
    async run(input, _, answer, post) {
      const { label, probs } = (await answer.read(await post("classify", { input }))).data[0];
      answer.said.text = `${label}\n${spellVector(probs)}`;
    },
  },
  none: {
    title: "Chat",
    hint: "This model has no tokenizer, so it takes only token ids. Start the server with --tokenizer to send it text.",
    placeholder: "",
  },
};

MODES.label = { ...MODES.embed, title: "Score", hint: "This model scores each token or step of a text." };

function modeOf(model) {
  if (!model.tokenizer) return MODES.none;
  return {
    "text-generation": model.chat_template ? MODES.chat : MODES.complete,
    "feature-extraction": MODES.embed,
    "text-ranking": MODES.rank,
    "text-classification": MODES.classify,
    "token-classification": MODES.label,
  }[model.task];
}
