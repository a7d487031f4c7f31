// The replicas and their shards, from /cluster.

const TIME_KINDS = ["compute", "collectives", "waiting"];

function setBadge(node, state) {
  const tones = { serving: "good", ready: "good", stopped: "bad", unreachable: "bad", without_weights: "bad" };
  node.className = `badge ${tones[state] ?? ""}`;
  setText(node, capitalized(state.replace("_", " ")));
  return node;
}

const badge = (state) => setBadge(element("span", ""), state);

// How the shard has spent the time between two looks. A shard tells of a wait only once it is over.
function timeShares(shard, before, seconds) {
  const spent = (kind) => Math.max(shard.seconds[kind] - before.seconds[kind], 0);
  const [compute, collectives] = [spent("compute"), spent("collectives")];
  const all = Math.max(seconds, compute + collectives) || 1;
  return { compute: compute / all, collectives: collectives / all, waiting: 1 - (compute + collectives) / all };
}

function timeBar(shares) {
  const parts = ["compute", "collectives"].map((kind) => {
    const part = element("div", kind);
    part.style.width = `${100 * shares[kind]}%`;
    return part;
  });
  const legend = (kind) => element("span", `legend ${kind}`, `${kind} ${Math.round(100 * shares[kind])}%`);
  return [element("div", "bar", ...parts), element("p", "row legends", ...TIME_KINDS.map(legend))];
}

function shardFacts(shard) {
  const facts = {
    Device: joined(shard.device, shard.description, shard.device === "cpu" && plural(shard.threads, "thread")),
    Layers: shard.first_layer + (shard.layers > 1 ? `–${shard.first_layer + shard.layers - 1}` : ""),
    Heads: whole(shard.query_heads),
    Weights: size(shard.weight_bytes),
    "KV cache": size(shard.kv_bytes),
  };
  const pair = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  return element("dl", "", ...Object.entries(facts).map(pair));
}

function shardCard(shard, shares) {
  const place = element("span", "place", joined(shard.host, `pid ${shard.pid}`));
  const title = element("div", "row", element("h4", "", `Shard ${shard.rank}`), place, badge(shard.phase || "starting"));
  return element("article", "shard", title, ...(shard.phase === "serving" ? [shardFacts(shard), ...timeBar(shares)] : []));
}

function replicaTitle(replica) {
  const stages = replica.pipeline_parallel_size;
  const facts = joined(
    stages > 1 && plural(stages, "stage"),
    replica.tensor_parallel_size > 1 && `tensors split ${replica.tensor_parallel_size} ways`,
    replica.scheduler?.kv_pages && `${whole(replica.scheduler.kv_pages)} KV pages`,
    plural(replica.restarts, "restart"),
  );
  return element("div", "row replica", element("h3", "", `Replica ${replica.id}`), badge(replica.state), facts);
}

class Shards {
  constructor(parent) {
    this.parent = parent;
    this.looks = [];
  }

  show(replicas) {
    const at = performance.now() / 1000;
    const keyOf = (shard) => `${shard.host} ${shard.pid}`;
    this.looks.push({ at, shards: new Map(replicas.flatMap(({ shards }) => shards.map((one) => [keyOf(one), one]))) });
    dropOldLooks(this.looks);

    // Drawing again would end the selection of someone who is copying a host or a failure.
    const selection = getSelection();
    if (!selection.isCollapsed && this.parent.contains(selection.anchorNode)) return;
    const card = (shard) => {
      const earlier = this.looks.find((look) => look.shards.has(keyOf(shard)));
      return shardCard(shard, timeShares(shard, earlier.shards.get(keyOf(shard)), at - earlier.at));
    };
    const parts = replicas.flatMap((replica) => [
      replicaTitle(replica),
      replica.last_failure ? element("p", "failure", `Last failure: ${replica.last_failure}`) : "",
      element("div", "shards", ...replica.shards.map(card)),
    ]);
    this.parent.replaceChildren(...(parts.length ? parts : [element("p", "replica", "No shards have joined.")]));
  }
}
