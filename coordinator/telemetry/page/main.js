// Looks at the server once a second, and asks for a key when it is refused.

const POLL_MS = 1000;

const NOTICES = {
  starting: "The model is loading. Requests wait until it is ready.",
  recovering: "No replica is ready. Requests wait, and go on where they were.",
  paused: "The server is paused, and generates nothing until /resume.",
  sleeping: "The server is asleep, and generates nothing until /wake_up.",
  updating: "New weights are loading. Requests wait, and go on with them.",
  without_weights: "An update failed, and the old weights are gone. Nothing is served until the next one.",
  draining: "The server is finishing its requests, and takes no new ones.",
  unreachable: "The server does not answer. This page keeps trying.",
};

const figures = new Figures(byId("plots"));
const shards = new Shards(byId("replicas"));
const chat = new Chat();
let shownState;
let listedFor; // the start time of the server whose models are listed
let nextLook;

function showState(state, notice = NOTICES[state]) {
  setBadge(byId("state"), state);
  setText(byId("notice"), notice ?? "");
  byId("notice").hidden = !notice;
  byId("main").hidden = state === "locked";
  byId("key-form").hidden = state !== "locked";
  document.body.classList.toggle("stale", state === "unreachable");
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
  figures.adapt(model);
  chat.adapt(model);
  if (state === "serving" && listedFor !== metrics.process_start_time_seconds) {
    listedFor = metrics.process_start_time_seconds;
    chat.listModels();
  }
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
    showState("unreachable", error instanceof Refusal ? capitalized(error.message) : undefined);
    figures.add();
  }
  clearTimeout(nextLook);
  nextLook = setTimeout(look, startedAt + POLL_MS - performance.now());
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.save(byId("key").value.trim());
  byId("key").value = "";
  look();
});

apiKey.load();
look();
