// One held-out task at a time, with its reply in each evaluation side by side.

function showEvaluations(tasks) {
  byId("evaluations").hidden = byId("evaluations-link").hidden = !tasks.length;
  if (!tasks.length) return;
  const rewardOf = (version) => version.episodes[0].reward;
  const label = ({ name, versions }) =>
    `${name.slice(0, 60)} · ${number(rewardOf(versions[0]))} → ${number(rewardOf(versions.at(-1)))}`;
  const choice = byId("evaluated-task");
  setChildren(choice, tasks.map((task) => html("option", {}, label(task))));
  const show = () => setChildren(byId("versions"), versionsView(tasks[choice.selectedIndex].versions));
  choice.addEventListener("input", show);
  // It opens on the task whose reward has changed most.
  const change = ({ versions }) => Math.abs(rewardOf(versions.at(-1)) - rewardOf(versions[0]));
  choice.selectedIndex = tasks.indexOf(tasks.reduce((a, b) => (change(b) > change(a) ? b : a)));
  show();
}

function versionsView(versions) {
  const prompt = versions.find((version) => !version.error)?.prompt ?? [];
  const ownPrompt = (version) => (JSON.stringify(version.prompt) === JSON.stringify(prompt) ? [] : version.prompt);
  const withoutTurn = ({ turn, ...message }) => messageView(message, "");
  const column = (version) => {
    const { reward, ending, messages } = version.episodes[0];
    return html("div", { class: "episode" },
      html("div", { class: "row" },
        html("b", {}, `Step ${version.step}`), quiet("reward"), html("b", {}, number(reward)),
        ending && ending !== "done" && badge(ending, "quiet")),
      version.error && html("pre", { class: "error" }, version.error),
      [...ownPrompt(version), ...messages].map(withoutTurn));
  };
  return [prompt.map(withoutTurn), html("div", { class: "episodes" }, versions.map(column))];
}
