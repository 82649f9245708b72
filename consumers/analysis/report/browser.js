const PAGE_GROUPS = 25;
const SHADES = {
  logprob: (sample, at) => `rgba(226,84,48,${0.8 * (1 - Math.exp(sample.logprobs[at] ?? 0))})`,
  version: (sample, at) => `hsla(${(sample.versions[at] * 137) % 360},70%,55%,0.35)`,
  mask: (sample, at) => (sample.mask[at] ? "rgba(22,155,114,0.25)" : "rgba(136,145,160,0.55)"),
};
const KEYS = {
  logprob: "Redder is less likely.",
  version: "Each version of the weights has its colour.",
  mask: "Green is trained on; grey is not.",
};

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function episodeView({ restarts, stages, output }) {
  const stage = ([name, status, seconds, error]) => {
    const text = `${name}: ${status}, ${short(seconds)} s${error ? `, ${error}` : ""}`;
    return element("span", { class: status === "done" ? "stage" : "stage troubled" }, text);
  };
  const restart = (reason) => element("span", { class: "stage troubled" }, `restarted: ${reason}`);
  const printed = output ? element("pre", { class: "faint" }, `Its command printed: ${output}`) : null;
  return element("div", {}, element("div", { class: "stages" }, restarts.map(restart), stages.map(stage)), printed);
}

function conversationView(lines, tokens) {
  const line = ([kind, label, text]) =>
    element("div", { class: `line ${kind}` }, element("span", { class: "faint" }, label), element("pre", {}, text));
  const pane = (...children) => element("div", { class: "pane" }, ...children);
  return element("div", { class: "grid" }, pane(lines.map(line)), pane(tokens));
}

function sampleName(samples, index) {
  const { episode, conversation, rollout } = samples[index];
  const branches = samples.filter((other) => other.rollout === rollout);
  if (branches.length > 1) return `Episode ${rollout}, branch ${branches.indexOf(samples[index]) + 1} of ${branches.length}`;
  return `${episode || conversation ? "Episode" : "Sample"} ${rollout}`;
}

function sampleView(sample, name, shade) {
  const tokens = sample.pieces.map((piece, at) => {
    const title = `logprob ${sample.logprobs[at] ?? "unknown"}, version ${sample.versions[at]}, mask ${sample.mask[at]}`;
    return element("span", { title, style: `background:${SHADES[shade](sample, at)}` }, piece);
  });
  const outcome = sample.error ? `error: ${sample.error}` : `reward ${short(sample.reward)}`;
  const turns = sample.episode && plural(sample.episode.turns, "turn");
  const facts = [outcome, turns, plural(tokens.length, "token"), sample.finish_reason].filter(Boolean);
  const reply = element("pre", { class: "reply" }, tokens);
  return [
    element("div", { class: sample.episode ? "episode" : "faint" }, `${name}: ${facts.join(", ")}`),
    sample.episode && episodeView(sample.episode),
    sample.text === null || sample.conversation ? null : element("pre", {}, sample.text),
    sample.conversation ? conversationView(sample.conversation, reply) : reply,
  ];
}

function groupView(group, shade, opened) {
  const fate = group.step ? `step ${group.step}` : [group.fate, group.reason].filter(Boolean).join(": ");
  const rewards = [...new Map(group.samples.map((sample) => [sample.rollout, short(sample.reward)])).values()].join(" ");
  const heading = element("span", { class: "faint" }, `${group.task_id} · ${fate} · rewards ${rewards} · `);
  const view = element("details", { class: "card" }, element("summary", {}, heading, group.prompt.split("\n").at(-1)));
  const fill = () => {
    if (view.open) opened.add(group);
    else opened.delete(group);
    if (view.open && view.children.length === 1) {
      const label = group.label ? element("p", {}, `Label: ${group.label}`) : null;
      const samples = group.samples.map((sample, index) => sampleView(sample, sampleName(group.samples, index), shade));
      view.append(element("div", {}, element("pre", {}, group.prompt), label, samples));
    }
  };
  view.addEventListener("toggle", fill);
  view.open = opened.has(group);
  fill();
  return view;
}

function groupBrowser(runs) {
  const choice = (name, options) =>
    element("select", { "aria-label": name }, options.map((option) => element("option", {}, option)));
  const search = element("input", { type: "search", placeholder: "Search prompts, replies, task ids and fates" });
  const [run, shade] = [choice("Run", runs.map((it) => it.name)), choice("Colour by", Object.keys(SHADES))];
  const [note, list, more] = [element("p"), element("div", { id: "groups" }), element("button", {}, "Show more")];
  const opened = new Set(runs.map((it) => it.groups[0]));
  const textOf = (group) => {
    const replies = group.samples.flatMap((sample) => [
      sample.text ?? sample.pieces.join(""),
      sample.error,
      ...(sample.conversation ?? []).flatMap((line) => line.slice(1)),
    ]);
    return (group.text ??= [group.task_id, group.fate, group.reason, group.prompt, ...replies].join("\n").toLowerCase());
  };
  let shown = PAGE_GROUPS;
  const draw = (count) => {
    const { groups, accepted } = runs[run.selectedIndex];
    const found = groups.filter((group) => textOf(group).includes(search.value.trim().toLowerCase()));
    shown = count;
    note.textContent = `${found.length} match. This page holds ${groups.length} of the run's ${accepted} groups. ${KEYS[shade.value]}`;
    list.replaceChildren(...found.slice(0, shown).map((group) => groupView(group, shade.value, opened)));
    more.hidden = found.length <= shown;
  };
  for (const control of [search, run]) control.addEventListener("input", () => draw(PAGE_GROUPS));
  shade.addEventListener("input", () => draw(shown));
  more.addEventListener("click", () => draw(shown + PAGE_GROUPS));
  run.hidden = runs.length === 1;
  draw(shown);
  return [element("div", { class: "controls" }, run, search, "Colour by", shade), note, list, more];
}
