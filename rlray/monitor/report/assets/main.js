// Reads the run's data, and fills the page.

const TRENDS = {
  rising: ["The reward is rising", "good"],
  falling: ["The reward is falling", "bad"],
  unclear: ["No clear change", ""],
  "loss rising": ["The loss is rising", "bad"],
  "loss falling": ["The loss is falling", "good"],
  "loss unclear": ["No clear change", ""],
  early: ["Too early to tell", ""],
};
const TONES = { done: "good", failed: "bad", interrupted: "bad" };

function showHeader(data) {
  const name = data.run.split("/").at(-1);
  document.title = `${name} · rlray`;
  byId("name").textContent = name;
  setChildren(byId("state"), badge(data.state, TONES[data.state] ?? ""));
  byId("facts").textContent = `${data.model} · step ${data.step} of ${data.steps} · ${duration(data.elapsed)}`;
  byId("error").textContent = data.error;
  byId("error").hidden = !data.error;
  byId("settings").textContent = data.settings;
  byId("written").textContent =
    `Written on ${new Date(1000 * data.written).toLocaleString()}. To update it: rlray report ${data.run}`;
  setChildren(byId("warnings"), data.warnings.map((warning) => html("p", { class: "warning" }, warning)));
  setChildren(byId("changes"), data.changes.map((change) => html("p", { class: "note" }, change)));
  setChildren(byId("notes"), data.notes.map((note) => html("p", { class: "note" }, note)));
}

function learningView({ trend, changes }) {
  const [verdict, tone] = TRENDS[trend];
  return [
    html("p", { class: `verdict ${tone}` }, verdict),
    changes.map(({ name, rewards, steps }) => html("div", { class: "change" },
      name,
      html("b", {}, rewards.map((reward) => number(reward)).join(" → ")),
      quiet(`steps ${steps.map(stepRange).join(" and ")}`))),
  ];
}

const LIMITS = new Map(Object.entries({
  generation: colour(3), environment: colour(1), reward: colour(4),
  learner: colour(0), "weight transfer": colour(2), checkpoints: colour(5),
}));

function speedView(bottleneck) {
  if (!bottleneck) return html("p", { class: "verdict" }, "Too early to tell");
  const { name, remedy, seconds } = bottleneck;
  const total = sum(Object.values(seconds));
  const spent = Object.entries(seconds).filter(([, part]) => part >= total / 100).sort((a, b) => b[1] - a[1]);
  return [
    html("p", { class: "verdict" }, name[0].toUpperCase() + name.slice(1), " ", quiet(`${duration(total)} a step`)),
    bar(spent.map(([limit, part]) => [LIMITS.get(limit), part])),
    html("div", { class: "legend" }, spent.map(([limit, part]) =>
      swatch(LIMITS.get(limit), `${limit} ${Math.round((100 * part) / total)}%`))),
    quiet(remedy),
  ];
}

/** The episode of median reward, in the first step and in the last. */
function sayingView(browser) {
  const scored = browser.groups.filter((group) => group.rewards.length);
  if (!scored.length) return html("p", { class: "verdict" }, "No episodes yet");
  return [...new Set([scored[0].step, scored.at(-1).step])].map((step) => {
    const episodes = scored.filter((group) => group.step === step)
      .flatMap((group) => group.episodes.map((episode) => ({ group, ...episode })))
      .filter((episode) => episode.reward !== null)
      .sort((a, b) => a.reward - b.reward);
    const { group, reward, messages } = episodes[Math.floor(episodes.length / 2)];
    const replies = messages.filter((message) => message.role === "assistant");
    const said = replies.map((reply) => reply.text || wordsOf(reply).join(" ")).join(" ▸ ");
    const asked = askedIn(group).slice(0, 200);
    return html("a", { class: "quote", href: "#groups", onclick: () => browser.open(group) },
      html("div", { class: "quiet clip" }, `Step ${step} · reward ${number(reward)} · ${asked}`),
      html("pre", {}, said.slice(0, 400).trim() || "(nothing)"));
  });
}

const data = JSON.parse(byId("data").textContent);
const browser = new Browser(data.groups);
showHeader(data);
fill(byId("learning"), {}, [learningView(data.learning)]);
fill(byId("speed"), {}, [speedView(data.bottleneck)]);
fill(byId("saying"), {}, [sayingView(browser)]);
showCurves(data.curves, (step) => browser.openStep(step),
  "By step. Where a line is smoothed, the faint one has the values. Click to see a step's groups.");
showTimeline(data.timeline, browser);
showEvaluations(data.evaluations);
