// A card with the newest value of each series, and their lines over the last two minutes.

// A plot starts with the first of these spans of seconds, and takes the next as it fills.
const SPANS = [30, 60, 120];

// The least round number, with a round half, that is not below `value`.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => unit * step >= value);
}

// Splits points into runs without a gap.
function runsOf(points) {
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(point.value)) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length > 0);
}

class Plot {
  // The scale reaches at least to `least`.
  constructor({ title, unit, least, series }) {
    this.least = least;
    this.card = byId("plot-template").content.firstElementChild.cloneNode(true);
    this.card.querySelector("h2").textContent = title;
    this.card.querySelector(".unit").textContent = unit;
    this.series = series.map((one) => this.addSeries(one));
  }

  addSeries({ name, color, read }) {
    const svg = this.card.querySelector("svg");
    const [area, line] = ["area", "line"].map((kind) => {
      const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
      path.classList.add(kind, color);
      return path;
    });
    const reading = element("b", "", figure(NaN));
    const label = name ? element("span", "", name) : "";
    this.card.querySelector(".readings").append(element("p", `reading ${color}`, reading, label));
    return { read, area, line, reading, points: [] };
  }

  // Without `moment`, the server did not answer, and the lines get a gap.
  add(now, moment) {
    for (const series of this.series) {
      const value = moment ? series.read(moment) : NaN;
      series.points = [...series.points.filter(({ at }) => at >= now - SPANS.at(-1)), { at: now, value }];
      setText(series.reading, figure(value));
    }
    const values = this.series.flatMap(({ points }) => points.map(({ value }) => value || 0));
    const top = roundUp(Math.max(this.least, ...values));
    const [high, middle] = this.card.querySelectorAll(".scale span");
    setText(high, compact.format(top));
    setText(middle, compact.format(top / 2));
    const span = SPANS.find((seconds) => seconds >= now - this.series[0].points[0].at) ?? SPANS.at(-1);
    setText(this.card.querySelector(".span span"), span < 60 ? `${span} s ago` : `${span / 60} min ago`);
    for (const series of this.series) this.draw(series, now, span, top);
  }

  draw({ points, area, line }, now, span, top) {
    const x = ({ at }) => (100 - (100 * (now - at)) / span).toFixed(2);
    const y = ({ value }) => (100 - (100 * value) / top).toFixed(2);
    const course = (run) => run.map((point) => `${x(point)},${y(point)}`).join(" ");
    const runs = runsOf(points);
    line.setAttribute("d", runs.map((run) => `M${course(run)}h0`).join(""));
    area.setAttribute("d", runs.map((run) => `M${x(run[0])},100 ${course(run)}V100z`).join(""));
  }
}
