// One chart for each metric. A point is [step, value, low, high].

const MEANINGS = new Map(Object.entries({
  reward: "The mean over episodes",
  entropy: "Near 0, it has stopped exploring",
  logprob_gap: "Between sampler and learner",
  flat_share: "Groups whose rewards are all equal",
  truncated_share: "Episodes that were cut off",
  sampled_tokens: "In one step",
  turns: "Replies in an episode",
  grad_norm: "Before clipping",
}));
const SMOOTH_FROM = 20;
// On a wide screen, the reward's chart and six more fill two rows of five.
const [FIRST_ROWS, ROW] = [7, 5];

function showCurves(charts, openStep, note) {
  const points = (chart) => chart.series.flatMap((series) => series.points);
  const steps = range(charts.flatMap(points).map(([step]) => step));
  if (steps[0] === steps[1]) steps[1] += 1;
  const values = (chart) => range(points(chart).flatMap(([, , low, high]) => [low, high]));
  const moves = (chart) => values(chart)[0] < values(chart)[1];
  // That every group is flat, or every reply cut off, is worth a chart even though it never changes.
  const leads = (chart) => chart.leading && (moves(chart) || /^reward$|_share$/.test(chart.name));
  const card = (chart) => chartCard(chart, steps, values(chart), openStep);
  const leading = charts.filter(leads);
  if (leading.length > FIRST_ROWS) leading.length -= (leading.length - FIRST_ROWS) % ROW;
  const others = charts.filter((chart) => !leading.includes(chart));
  const constant = (chart) => html("div", {}, quiet(chart.name), `always ${number(values(chart)[0])}`);
  setChildren(byId("leading"), leading.map(card));
  setChildren(byId("others"), others.filter(moves).map(card));
  setChildren(byId("constants"), others.filter((chart) => !moves(chart)).map(constant));
  byId("constants").hidden = others.every(moves);
  byId("more").hidden = !others.length;
  byId("more").firstElementChild.textContent = count(others.length, "more metric");
  const merged = range(charts.flatMap((chart) => chart.series.map((series) => series.merged)))[1];
  byId("curves-note").textContent = !charts.length
    ? "No step has ended yet."
    : merged > 1
      ? `By step. A point is the mean of up to ${merged} steps, and the band is their range.`
      : note;
}

function chartCard(chart, steps, values, openStep) {
  const tint = (series, index) =>
    "run" in series
      ? colour(series.run)
      : (ACTIVITIES.get(series.label) ?? colour(series.marks ? Math.max(1, index) : index));
  const alone = chart.series.filter((series) => !series.marks).length === 1;
  const lines = chart.series.map((series, index) => ({ ...series, tint: tint(series, index), alone }));
  const last = (line) => number(line.points.at(-1)[1]);
  const label = (line) => (alone || line.marks ? `${line.label} ${last(line)}` : line.label);
  const named = lines.length > 1 || lines[0].marks;
  const plot = html("div", { class: "plot" });
  onWidth(plot, (width) => setChildren(plot, drawChart(lines, steps, values, width, plot.clientHeight, openStep)));
  return html("div", { class: "card chart", "data-name": chart.name },
    html("div", { class: "title" }, html("span", { class: "clip" }, chart.name), !named && last(lines[0])),
    html("div", { class: "legend" },
      named ? lines.map((line) => swatch(line.tint, label(line))) : MEANINGS.get(chart.name)),
    plot);
}

function drawChart(lines, steps, [low, high], width, height, openStep) {
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = high ? range([0, high]) : [0, 1];
  const margin = (high - low) * 0.06;
  const values = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  const marks = ticks(values, Math.max(3, height / 55));
  const left = 10 + 6.5 * Math.max(3, ...marks.map((value) => number(value, 6).length));
  const [right, top, bottom] = [width - 10, 10, height - 20];
  const [x, y] = [scale(steps, left, right), scale(values, bottom, top)];
  const cursor = svg("line", { class: "cursor", y1: top, y2: bottom, visibility: "hidden" });
  const pointed = (event) => {
    const at = event.clientX - event.currentTarget.getBoundingClientRect().left;
    const nearest = (points) => points.reduce((a, b) => (Math.abs(x(b[0]) - at) < Math.abs(x(a[0]) - at) ? b : a));
    return nearest(lines.flatMap((line) => line.points))[0];
  };
  const onpointermove = (event) => {
    const step = pointed(event);
    fill(cursor, { x1: x(step), x2: x(step), visibility: "visible" }, []);
    const said = (line) => line.points.filter(([at]) => at === step).map(([, v]) => `${line.label}: ${number(v, 5)}`);
    tip(event, [`step ${step}`, ...lines.flatMap(said)]);
  };
  const onpointerleave = (event) => {
    cursor.setAttribute("visibility", "hidden");
    tip(event);
  };
  return svg("svg", { width, height, onpointermove, onpointerleave, onclick: (event) => openStep(pointed(event)) },
    marks.map((value) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 7, y: y(value) + 4, "text-anchor": "end" }, number(value, 6)),
    ]),
    ticks(steps, width / 70, 1).map((step) =>
      svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, number(step, 6))),
    lines.map((line) => drawLine(line, x, y)),
    cursor);
}

function drawLine({ points, tint, marks, merged, alone, run }, x, y) {
  const path = (some, column) => some.map((point) => `${x(point[0])},${y(point[column])}`).join(" ");
  const line = (some, opacity) => svg("polyline", { points: path(some, 1), stroke: tint, opacity });
  if (merged > 1) {
    const band = `${path(points, 2)} ${path(points.toReversed(), 3)}`;
    return [svg("polygon", { points: band, fill: tint, opacity: 0.18 }), line(points, 1)];
  }
  if (!marks && points.length >= SMOOTH_FROM) {
    return alone || run !== undefined ? [line(points, 0.25), line(smoothed(points), 1)] : line(points, 1);
  }
  const dot = ([step, value, low, high]) => [
    svg("line", { x1: x(step), x2: x(step), y1: y(low), y2: y(high), stroke: tint, "stroke-width": 1.5 }),
    svg("circle", { cx: x(step), cy: y(value), r: marks && points.length < 40 ? 3.5 : 2, fill: tint }),
  ];
  return [line(points, marks ? 0.6 : 1), points.map(dot)];
}

/** A centred moving mean, which does not lag behind the evaluations. */
function smoothed(points) {
  const reach = Math.ceil(points.length / 25);
  return points.map(([step], index) => {
    const near = points.slice(Math.max(0, index - reach), index + reach + 1);
    return [step, sum(near.map(([, value]) => value)) / near.length];
  });
}
