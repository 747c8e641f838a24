// The tables, and the start of it all.

const PARTS = { steps: "Steps", wait: "Data wait", evaluations: "Evaluations", saves: "Saves", lost: "Lost" };
const ROWS_AT_FIRST = 32;

const totalSeconds = (run) => sum(Object.values(run.seconds));
const fill = (id, ...children) => find(`#${id} .body`).append(...children.flat(2));
const heading = (run) => (runs.length > 1 ? [element("h3", runName(run))] : []);

function runRow(run) {
  const box = Object.assign(element("input"), { type: "checkbox", checked: true });
  box.onchange = () => {
    run.isShown = box.checked;
    redraw();
  };
  const { best } = run;
  return [
    runs.length > 1 ? element("label", box, " ", runName(run)) : runName(run),
    badge(run.status),
    best ? [element("b", best.value), aside(`${best.name} at step ${whole(best.step)}`)] : "–",
    [whole(run.step), run.maxSteps ? aside(`of ${whole(run.maxSteps)}`) : null],
    whole(run.attemptCount),
    whole(run.lostSteps),
    duration(totalSeconds(run)),
  ];
}

function showRuns() {
  const heads = ["Run", "Status", "Best", "Step", "Attempts", "Steps lost", "Time"];
  find("#runs").append(table(heads, runs.map(runRow), [3, 4, 5, 6]));
}

function showTime() {
  const parts = Object.keys(PARTS);
  const rows = runs.map((run) => {
    const seconds = parts.map((part) => run.seconds[part] ?? 0);
    const shares = seconds.map((each) => each / (totalSeconds(run) || 1));
    const bars = parts.map((part, i) => styled(element(`span.part-${part}`), { flex: `${shares[i]} 0 0` }));
    const figures = seconds.map((each, i) => (each ? [duration(each), aside(percent(shares[i]))] : "–"));
    return [runName(run), element("div.stack", bars.filter((_, i) => shares[i])), ...figures];
  });
  const heads = parts.map((part) => [element(`span.patch.part-${part}`), PARTS[part]]);
  fill("time", table(["Run", "", ...heads], rows, [2, 3, 4, 5, 6]));
}

function rowList({ rows, rowCount, problem }) {
  if (problem) return aside(problem);
  const shown = rows.some((row) => row.length > 16) ? 4 : ROWS_AT_FIRST;
  const first = element("span.rows", rows.slice(0, shown).join(", "));
  if (rowCount <= shown) return first;
  const rest = element("span.rows", rows.slice(shown).join(", "));
  const unlisted = rowCount > rows.length ? aside("“orchestra rows” lists them all.") : null;
  return [first, element("details", element("summary", `${whole(rowCount - shown)} more`), rest, unlisted)];
}

function worstRow(worst) {
  const link = Object.assign(element("a", whole(worst.step)), { href: "#curves" });
  link.onclick = () => void zoomTo([Math.max(0, worst.step - 50), worst.step + 50]);
  return [link, element("b", worst.loss), worst.usual ?? "–", whole(worst.length), rowList(worst)];
}

function showWorst() {
  const heads = ["Step", "Loss", "Around it", "In a row", "Source rows"];
  fill("worst", runs.map((run) => [
    ...heading(run),
    run.worst.length ? table(heads, run.worst.map(worstRow), [0, 1, 2, 3]) : note("No step stands out."),
  ]));
}

function profileParts({ stages, verdict, data_wait_share: waited }) {
  const longest = Math.max(...stages.map((stage) => stage.held_seconds)) || 1;
  const rows = stages.map((stage) => [
    stage.stage,
    element("div.stack.meter", styled(element("span.part-steps"), { width: `${(100 * stage.held_seconds) / longest}%` })),
    whole(stage.rows),
    whole(stage.workers),
    duration(stage.busy_seconds),
    duration(stage.waiting_seconds),
    stage.queue_fill === null ? "–" : percent(stage.queue_fill),
  ]);
  const heads = ["Stage", "Held up training", "Rows", "Workers", "Busy", "Waiting", "Queue fill"];
  const summary = element("p", `${verdict} Training waited for data for ${percent(waited)} of the time.`);
  return [summary, table(heads, rows, [2, 3, 4, 5, 6])];
}

function tuningParts({ tunings, tuningCount }) {
  const rows = tunings.map((each) => [
    whole(each.step), each.stage, each.setting, `${each.old ?? "auto"} → ${each.new ?? "auto"}`, each.reason,
  ]);
  const listed = tunings.length < tuningCount ? `, ${tunings.length} of ${whole(tuningCount)}` : "";
  return [element("p", `Autotune’s changes${listed}:`), table(["After step", "Stage", "Setting", "Change", "Reason"], rows, [0])];
}

function showPipeline() {
  const advice = "Not profiled. To see each stage here, call init() and start() on ds.profiling_manager() before train().";
  if (runs.every((run) => !run.profile && !run.tuningCount)) return fill("pipeline", note(advice));
  fill("pipeline", runs.map((run) => [
    ...heading(run),
    ...(run.profile ? profileParts(run.profile) : []),
    ...(run.tuningCount ? tuningParts(run) : []),
    ...(run.profile || run.tuningCount ? [] : [note(advice)]),
  ]));
}

function showAttempts() {
  const started = (time) => new Date(1000 * time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  const rows = runs.flatMap((run) => run.attempts.map((attempt, i) => [
    i ? "" : runName(run),
    String(attempt.number),
    started(attempt.started),
    duration(attempt.seconds),
    `${whole(attempt.firstStep)} → ${whole(attempt.lastStep)}`,
    whole(attempt.lostSteps),
    [badge(attempt.outcome), attempt.error ? ` ${attempt.error}` : null],
    attempt.check ?? "–",
  ]));
  const heads = ["Run", "Attempt", "Started", "Time", "Steps", "Lost", "Outcome", "Check"];
  fill("attempts", table(heads, rows, [1, 3, 4, 5]));
}

function showSettings() {
  const settings = runs.map((run) => new Map(run.settings));
  const names = new Set(settings.flatMap((each) => [...each.keys()]));
  const rows = [...names].map((name) => [name, ...settings.map((each) => each.get(name) ?? "–")]);
  const differing = rows.filter(([, first, ...others]) => others.some((other) => other !== first));
  const heads = () => ["Setting", ...runs.map(runName)];
  if (runs.length > 1) fill("settings", differing.length ? table(heads(), differing) : note("The runs have the same settings."));
  const summary = element("summary", "All arguments and versions, as of the latest attempt");
  fill("settings", element("p"), element("details", summary, table(heads(), rows)));
}

document.title = `${runs.map((run) => run.name).join(", ")} · Training report`;
find("footer").append(`Made by Orchestra ${version}. Charts by Plotly.`);
showRuns();
showTime();
showWorst();
showPipeline();
showAttempts();
showSettings();
drawCharts().then(() => (document.body.dataset.state = "drawn"));
