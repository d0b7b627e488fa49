// A lane for each actor. A generator's lane has a bar for each group, from its lease to its reward.

const ACTIVITIES = new Map(Object.entries({
  waiting: "var(--idle)", training: colour(0), publishing: colour(2),
}));
const ROLLOUT = colour(3);
const EVALUATED = colour(1);
const LANE_GAP = 6;

function showTimeline({ learner, groups, evaluations }, browser) {
  byId("timeline").hidden = !learner.length;
  if (!learner.length) return;
  const generators = [...Map.groupBy(groups, (group) => group.actor)]
    .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
  const lanes = [
    { name: "learner", rows: [learner], height: 26 },
    ...generators.map(([name, spans]) => ({ name, rows: stacked(spans), height: generators.length > 6 ? 20 : 52 })),
  ];
  const times = range([...[...learner, ...groups].flatMap((each) => each.span), ...evaluations.map((each) => each.at)]);
  times[1] = Math.max(times[1], times[0] + 0.01);
  byId("timeline-note").textContent =
    `Steps ${stepRange(range(learner.map((each) => each.step)))}. Point at a bar to see its step's work.`;
  setChildren(byId("actors"), lanes.map(({ name, height }) =>
    html("div", { style: { height: `${height}px`, marginBottom: `${LANE_GAP}px` } }, name)));
  setChildren(byId("timeline-legend"),
    ["waiting", "training", "publishing"].map((activity) => swatch(ACTIVITIES.get(activity), activity)),
    swatch(ROLLOUT, "running a group"), swatch(EVALUATED, "an evaluation ended"),
    "An empty generator lane is idle, evaluating, or working for a step that is not shown.");
  const tracks = byId("tracks");
  const draw = () => {
    const middle = (tracks.scrollLeft + tracks.clientWidth / 2) / tracks.scrollWidth;
    const width = Math.floor(tracks.clientWidth * 2 ** byId("zoom").value);
    setChildren(tracks, drawLanes(lanes, evaluations, times, width, browser));
    tracks.scrollLeft = middle * width - tracks.clientWidth / 2;
  };
  onWidth(tracks, draw);
  byId("zoom").addEventListener("input", draw);
}

/** Rows in which no two groups overlap. */
function stacked(groups) {
  const rows = [];
  for (const group of groups.toSorted((a, b) => a.span[0] - b.span[0])) {
    const free = rows.find((row) => row.at(-1).span[1] <= group.span[0]);
    if (free) free.push(group);
    else rows.push([group]);
  }
  return rows;
}

function drawLanes(lanes, evaluations, times, width, browser) {
  const x = scale(times, 4, width - 4);
  const drawing = svg("svg", { width });
  const point = (event, step, ...lines) => {
    drawing.classList.toggle("pointing", step !== null);
    for (const rect of drawing.querySelectorAll(".pointed")) rect.classList.remove("pointed");
    for (const rect of drawing.querySelectorAll(`[data-step="${step}"]`)) rect.classList.add("pointed");
    tip(event, lines);
  };
  const onpointerleave = (event) => point(event, null);
  const block = ({ activity, id, step, span: [start, end] }, y, height) => {
    const group = browser.find(step, id);
    const what = activity ?? `group ${id}`;
    return svg("rect", {
      x: x(start), y, height, width: Math.max(0.5, x(end) - x(start) - 0.5), "data-step": step,
      fill: ACTIVITIES.get(activity) ?? ROLLOUT, class: group ? "opens" : "",
      onpointerenter: (event) => point(event, step, `step ${step}`, `${what}: ${duration(end - start)}`),
      onpointerleave,
      onclick: () => group && browser.open(group),
    });
  };
  let top = 0;
  for (const { rows, height } of lanes) {
    const pitch = height / rows.length;
    const thickness = rows.length > 1 ? pitch * 0.8 : pitch;
    fill(drawing, {}, [
      svg("rect", { class: "lane", y: top, width, height, rx: 3 }),
      rows.map((row, index) => row.map((each) => block(each, top + index * pitch, thickness))),
    ]);
    top += height + LANE_GAP;
  }
  const unit = times[1] - times[0] > 900 ? 60 : 1;
  const late = times[1] > 600;
  const marks = ticks(times.map((time) => time / unit), width / 110, late ? 1 / unit : 0).map((mark) => mark * unit);
  return fill(drawing, { height: top + 16 }, [
    evaluations.map(({ step, at }) => svg("rect", {
      x: x(at) - 1, width: 2, height: top - LANE_GAP, fill: EVALUATED, onpointerleave,
      onpointerenter: (event) => point(event, null, `the evaluation of step ${step} ended`),
    })),
    marks.filter((time) => x(time) > 24 && x(time) < width - 24).map((time) =>
      svg("text", { x: x(time), y: top + 10, "text-anchor": "middle" }, late ? clock(time) : `${number(time, 6)} s`)),
  ]);
}

function clock(seconds) {
  const rounded = Math.round(seconds);
  const [minutes, rest] = [Math.floor(rounded / 60) % 60, rounded % 60].map((part) => `${part}`.padStart(2, "0"));
  return `${Math.floor(rounded / 3600)}:${minutes}:${rest}`;
}
