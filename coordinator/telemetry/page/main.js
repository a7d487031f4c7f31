// Looks at the server once a second, and asks for a key when it is refused.

const POLL_MS = 1000;

const NOTICES = {
  starting: "The model is loading. Requests wait until it is ready.",
  recovering: "No replica is ready. Requests wait, and go on where they were.",
  draining: "The server is finishing its requests, and takes no new ones.",
  unreachable: "The server does not answer. This page keeps trying.",
};

const figures = new Figures(byId("plots"));
const shards = new Shards(byId("replicas"));
const chat = new Chat();
let shownState;

function showState(state) {
  setBadge(byId("state"), state);
  setText(byId("notice"), NOTICES[state] ?? "");
  byId("notice").hidden = !NOTICES[state];
  byId("main").hidden = state === "locked";
  byId("key-form").hidden = state !== "locked";
  document.body.classList.toggle("stale", state === "unreachable");
  if (state === "serving" && shownState !== state) chat.listModels();
  shownState = state;
}

function showCluster({ state, model, replicas, scheduler, replayed_sequences }, metrics) {
  const count = replicas.reduce((sum, replica) => sum + replica.shards.length, 0);
  document.title = `${model.name} · Trireme`;
  setText(byId("model-name"), model.name);
  setText(byId("facts"), joined(plural(count, "shard"), model.max_model_len && `context of ${whole(model.max_model_len)} tokens`));
  const totals = joined(
    plural(metrics["vllm:request_success_total"], "request"),
    plural(scheduler.steps, "step"),
    `${whole(scheduler.preemptions)} preempted`,
    `${whole(replayed_sequences)} replayed`,
  );
  setText(byId("totals"), totals);
  showState(state);
  shards.show(replicas);
  chat.adapt(model);
}

function askForKey() {
  showState("locked");
  setText(byId("key-error"), apiKey.text ? "The server refused that key." : "");
  apiKey.save("");
  byId("key").focus();
}

async function look() {
  const startedAt = performance.now();
  try {
    const cluster = await (await ask("cluster")).json();
    const metrics = parseMetrics(await (await ask("metrics")).text());
    const unlocked = shownState === "locked";
    showCluster(cluster, metrics);
    figures.add(metrics);
    if (unlocked) byId("prompt").focus();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showState("unreachable");
    figures.add();
  }
  setTimeout(look, startedAt + POLL_MS - performance.now());
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.save(byId("key").value.trim());
  byId("key").value = "";
  look();
});

apiKey.load();
look();
