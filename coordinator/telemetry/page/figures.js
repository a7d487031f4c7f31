// What the plots show, from the metrics of the last few seconds.

const WINDOW_SECONDS = 5;

// Keeps those that span the window.
function dropOldLooks(looks) {
  while (looks.length > 2 && looks[1].at <= looks.at(-1).at - WINDOW_SECONDS) looks.shift();
}

// The newest metrics, and their change since an earlier look.
class Moment {
  constructor(earlier, latest) {
    this.earlier = earlier;
    this.latest = latest;
  }
  gauge = (name) => this.latest.metrics[`vllm:${name}`];
  rise = (name) => this.gauge(name) - this.earlier.metrics[`vllm:${name}`];
  rate = (name) => this.rise(name) / (this.latest.at - this.earlier.at);
  percent = (part, whole) => (100 * this.rise(part)) / this.rise(whole);
  meanMilliseconds = (name) => (1000 * this.rise(`${name}_sum`)) / this.rise(`${name}_count`);
}

// `generating` says which models a plot is for, unless it is for all.
const PLOTS = [
  {
    title: "Finished",
    generating: false,
    unit: "inputs/s",
    least: 2,
    series: [{ color: "accent", read: (moment) => moment.rate("e2e_request_latency_seconds_count") }],
  },
  {
    title: "Generated",
    generating: true,
    unit: "tokens/s",
    least: 10,
    series: [{ color: "accent", read: (moment) => moment.rate("generation_tokens_total") }],
  },
  {
    title: "Prompts",
    unit: "tokens/s",
    least: 10,
    series: [
      { name: "all", color: "accent", read: (moment) => moment.rate("prompt_tokens_total") },
      { name: "cached", color: "sea", read: (moment) => moment.rate("prompt_tokens_cached_total") },
    ],
  },
  {
    title: "Requests",
    unit: "sequences",
    least: 4,
    series: [
      { name: "running", color: "accent", read: (moment) => moment.gauge("num_requests_running") },
      { name: "waiting", color: "second", read: (moment) => moment.gauge("num_requests_waiting") },
    ],
  },
  {
    title: "Time to the result",
    generating: false,
    unit: "mean, ms",
    least: 10,
    series: [{ color: "third", read: (moment) => moment.meanMilliseconds("e2e_request_latency_seconds") }],
  },
  {
    title: "Time in the queue",
    generating: false,
    unit: "mean, ms",
    least: 2,
    series: [{ color: "third", read: (moment) => moment.meanMilliseconds("request_queue_time_seconds") }],
  },
  {
    title: "Time to first token",
    generating: true,
    unit: "mean, ms",
    least: 10,
    series: [{ color: "third", read: (moment) => moment.meanMilliseconds("time_to_first_token_seconds") }],
  },
  {
    title: "Time between tokens",
    generating: true,
    unit: "mean, ms",
    least: 2,
    series: [{ color: "third", read: (moment) => moment.meanMilliseconds("inter_token_latency_seconds") }],
  },
  {
    title: "Speculation",
    generating: true,
    unit: "%",
    least: 10,
    series: [
      {
        name: "of drafts accepted",
        color: "accent",
        read: (moment) => moment.percent("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"),
      },
      {
        name: "of the output",
        color: "sea",
        read: (moment) => moment.percent("spec_decode_num_accepted_tokens_total", "generation_tokens_total"),
      },
    ],
  },
  {
    title: "KV cache",
    unit: "% in use",
    least: 2,
    series: [{ color: "sea", read: (moment) => 100 * moment.gauge("kv_cache_usage_perc") }],
  },
];

class Figures {
  constructor(parent) {
    this.plots = PLOTS.map((settings) => new Plot(settings));
    this.looks = [];
    parent.append(...this.plots.map((plot) => plot.card));
  }

  adapt(model) {
    const generates = model.task === "text-generation";
    PLOTS.forEach(({ generating }, index) => (this.plots[index].card.hidden = generating === !generates));
  }

  // Without `metrics`, the server did not answer. Counters start again with a new server.
  add(metrics) {
    const at = performance.now() / 1000;
    const startOf = (some) => some?.process_start_time_seconds;
    if (startOf(metrics) !== startOf(this.looks[0]?.metrics)) this.looks = [];
    if (metrics) this.looks.push({ at, metrics });
    dropOldLooks(this.looks);
    const moment = metrics && new Moment(this.looks[0], this.looks.at(-1));
    for (const plot of this.plots) plot.add(at, moment);
  }
}
