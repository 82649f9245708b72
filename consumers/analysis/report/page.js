const RUNS = JSON.parse(document.getElementById("data").textContent);
const CHARTS = {
  reward: "Reward",
  length: "Reply length, tokens",
  lag: "Lag, steps",
  mismatch: "Logprob mismatch",
  throughput: "Throughput, tokens a second",
  delta_bytes: "Delta size, bytes",
};
const FATES = ["pending", "leased", "ready", "trained", "filtered", "stale", "dead"];

const named = (run, index) => element("span", {}, dot(index), run.name);
const counted = (counts, unit = "") => counts.map(([name, count]) => [name, count, count, short(count) + unit]);

function section(title, note, ...children) {
  return element("section", {}, element("h2", {}, title), note ? element("p", {}, note) : null, ...children);
}

const grid = (cards) => element("div", { class: "grid" }, cards);
const eachRun = (body) => grid(RUNS.map((run, index) => card(named(run, index), ...body(run, index))));

function overview() {
  const rows = RUNS.map((run, index) => {
    const rewards = run.steps.reward;
    const change = rewards.length ? `${short(rewards[0])} → ${short(rewards.at(-1))}` : "";
    const counts = [run.step, run.samples, run.tokens, run.errors].map(short);
    return [named(run, index), run.model.split("/").at(-1), run.origin ?? "", ...counts, change];
  });
  const head = ["Run", "Model", "Origin", "Steps", "Samples", "Tokens", "Reward errors", "Reward"];
  return element("div", { class: "card" }, table(head, rows));
}

function byStep() {
  const series = (run, key) => run.steps.step.map((step, at) => [step, run.steps[key][at]]).filter((it) => it[1] !== null);
  const scores = (run, set) => run.evaluations.filter((it) => it[0] === set && it[2] !== null).map((it) => it.slice(1));
  const chart = (title, line) => card(title, lineChart(RUNS.map(line), RUNS.map((run) => run.name)));
  const sets = new Set(RUNS.flatMap((run) => run.evaluations.map((it) => it[0])));
  return grid([
    ...Object.entries(CHARTS).map(([key, title]) => chart(title, (run) => series(run, key))),
    ...[...sets].map((set) => chart(`Reward on the evaluation set ${set}`, (run) => scores(run, set))),
  ]);
}

function differences() {
  const keys = [...new Set(RUNS.flatMap((run) => Object.keys(run.settings)))];
  const rows = keys.map((key) => [key, ...RUNS.map((run) => run.settings[key] ?? "")]);
  const differing = rows.filter((row) => new Set(row.slice(1)).size > 1);
  if (!differing.length) return null;
  return section("Settings that differ", "", element("div", { class: "card" }, table(["Key", ...RUNS.map(named)], differing)));
}

const fates = (run, index) => [
  bars(counted(FATES.map((fate) => [fate, run.fates[fate] ?? 0])), index),
  run.reasons.length ? table(["Fate", "A reason of this kind", "Tasks"], run.reasons) : null,
];

const time = (run, index) => [
  element("p", {}, "The trainer, in all"),
  bars(counted(Object.entries(run.time.trainer), " s"), index),
  element("p", {}, "A group, on average"),
  bars(counted(Object.entries(run.time.group), " s"), index),
];

function bias(run, index) {
  const row = ([name, all, trained]) => [name, all, trained, `${Math.round((100 * trained) / all)}% of ${short(all)}`];
  const one = ([by, rows]) => card([named(run, index), `: by ${by}`], bars(rows.map(row), index));
  return grid(Object.entries(run.bias).map(one));
}

function passRates(run, index) {
  const order = ["0", "under ⅓", "⅓ to ⅔", "over ⅔", "1"].map((band) => [band, run.pass_rates[band]]);
  const rows = run.prompts.map(([prompt, ...figures]) => [prompt, ...figures.map(short)]);
  const list = table(["Prompt: the hardest, then the easiest", "Samples", "Passed", "Reward"], rows);
  return [bars(counted(order, " prompts"), index), element("div", { class: "tall" }, list)];
}

document.title = `Rollbook: ${RUNS.map((run) => run.name).join(", ")}`;
const sections = [
  element("h1", {}, document.title),
  overview(),
  section("By step", "", byStep()),
  differences(),
  section("Fates", "Every task that was submitted has exactly one.", eachRun(fates)),
  section("Where the time went", "", eachRun(time)),
  section("Selection bias", "Grey is the samples generated, and colour those trained on.", RUNS.map(bias)),
  section("Pass rate by prompt", "A sample passes if its reward is above 0.", eachRun(passRates)),
  section("Groups", "", groupBrowser(RUNS)),
];
document.querySelector("main").append(...sections.filter(Boolean));
