"use strict";
// Draws the data that `page_data` in __init__.py collected. Text from that data enters the page only as text nodes.
// Plotly interprets markup, so any such text that it gets must first be escaped by `hoverName`.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const COLOURS = 8, DASHES = ["solid", "dash", "dot", "dashdot"];
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const colourName = (arm) => `arm-${arm && 1 + ((arm - 1) % (COLOURS - 1))}`;
const dash = (arm) => DASHES[arm && Math.floor((arm - 1) / (COLOURS - 1)) % DASHES.length];
const number = (value) => (typeof value === "number" ? String(Number(value.toFixed(3))) : "");

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// On a narrow screen the style sheet hides the headers, and shows each cell's label.
function table(headers, rows) {
  for (const row of rows) [...row.cells].forEach((cell, index) => (cell.dataset.label = headers[index]));
  const head = element("tr", { className: "headers" }, ...headers.map((text) => element("th", {}, text)));
  return element("table", {}, head, ...rows);
}

function fill(id, labels) {
  byId(id).replaceChildren(...labels.map((label, index) => new Option(label, index)));
}

function plot(node, traces, title) {
  const values = traces.flatMap((trace) => trace.y), isShare = values.every((value) => value >= 0 && value <= 1);
  const isTouched = matchMedia("(any-pointer: coarse), (max-width: 700px)").matches; // a swipe must scroll the page
  const axis = { zeroline: false, gridcolor: themed("rule"), fixedrange: isTouched, automargin: true };
  const layout = {
    height: 220, showlegend: false, margin: { l: 44, r: 8, t: 8, b: 40 }, dragmode: isTouched ? false : "zoom",
    paper_bgcolor: themed("page"), plot_bgcolor: themed("page"), font: { color: themed("faint") },
    hovermode: "x unified", hoverdistance: -1, hoverlabel: { namelength: -1, font: { color: themed("text") } },
    xaxis: { ...axis, title: { text: title, font: { size: 12 } }, spikethickness: 1 },
    yaxis: { ...axis, autorangeoptions: isShare ? { clipmin: -0.03, clipmax: 1.03 } : {} },
  };
  Plotly.newPlot(node, traces, layout, { displayModeBar: false, responsive: true });
}

const hoverName = (name) =>
  name.match(/.{1,28}(\s|$)|.{1,28}/gsu).map((line) => line.replaceAll("&", "&amp;").replaceAll("<", "&lt;")).join("<br>");

function showFindings() {
  const line = ([label, text]) => [element("dt", {}, label), element("dd", { className: label }, text)];
  const finding = ({ name, grave, evidence, where, lines }, index) =>
    element("details", { className: grave ? "finding grave" : "finding", open: grave && index < 3 },
      element("summary", {}, element("b", {}, grave ? `${name} (grave)` : name), ` ${evidence} `,
        element("span", { className: "note" }, where)),
      element("dl", {}, ...lines.flatMap(line)));
  const findings = [...data.findings].sort((a, b) => b.grave - a.grave).map(finding);
  byId("findings").append(...(findings.length ? findings : [element("p", {}, "No problems were found.")]));
}

function showComparison() {
  const { conclusion, headers, rows, note } = data.comparison;
  byId("conclusion").append(...conclusion.map((text) => element("p", {}, text)));
  const cell = (text) => element("td", { className: /\n(better|worse)$/.exec(text)?.[1] ?? "" }, text);
  if (rows) byId("comparison").append(table(headers, rows.map((row) => element("tr", {}, ...row.map(cell)))));
  byId("comparison-note").textContent = note;
}

function showCurves() {
  const axis = byId("axis"), metrics = data.sections[byId("section").value]?.[1] ?? [];
  const chosen = [...byId("arms").querySelectorAll("input:checked")].map((box) => Number(box.value));
  byId("curves").querySelectorAll(".js-plotly-plot").forEach((node) => Plotly.purge(node));
  const figures = metrics.map((m) => element("figure", {}, element("figcaption", {}, data.titles[m] ?? m), element("div")));
  byId("curves").replaceChildren(...figures);
  metrics.forEach((metric, index) => {
    const traces = chosen.filter((arm) => data.arms[arm].curves[metric]).flatMap((arm) => {
      const curve = data.arms[arm].curves[metric], x = curve[axis.value], color = themed(colourName(arm));
      const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
      const reach = (bounds) => bounds.map((bound, i) => (bound === null ? null : Math.abs(bound - curve.mean[i])));
      const error_y = curve.prompts_low &&
        { array: reach(curve.prompts_high), arrayminus: reach(curve.prompts_low), color, thickness: 1, width: 2 };
      const line = { color, width: 2, dash: dash(arm) }, name = hoverName(data.arms[arm].name);
      const hovertemplate = "%{y:.3~r} at %{x}"; // an arm's nearest point may be far from the pointer
      return [
        { ...edge, y: curve.low },
        { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${color}30` },
        { x, y: curve.mean, mode: x.length > 1 ? "lines" : "markers", line, name, error_y, hovertemplate },
      ];
    });
    plot(figures[index].lastChild, traces, axis.selectedOptions[0].text);
  });
}

function chooseSection() {
  const metrics = data.sections[byId("section").value][1], boxes = [...byId("arms").querySelectorAll("input")];
  const having = boxes.filter((box) => metrics.some((metric) => data.arms[box.value].curves[metric]));
  if (!having.some((box) => box.checked)) having[0].checked = true;
  showCurves();
}

const runs = data.arms.flatMap((arm) => arm.runs.filter((run, i) => !i || run.groups.length).map((run) => ({ arm, run })));
const advantages = (row) => [row, ...(row.turns ?? [])].map((part) => part.advantage);
const isChanged = (row) =>
  row.fate !== "trained" || row.weights !== null || advantages(row).some((value) => value !== row.advantage_before);
let groups = [];

function showRun() {
  const { run } = runs[byId("run").value];
  groups = run.groups.filter((group) => !byId("changed").checked || group.rows.some(isChanged));
  fill("group", groups.map((group) => `step ${group.step}, prompt ${group.prompt_id}`));
  byId("recipe").textContent = JSON.stringify({ recipe: run.recipe, versions: run.versions }, null, 2);
  showGroup();
}

function token(text, weight) {
  if (weight === 1) return text;
  const node = element("span", { className: `token ${weight < 1 ? "less" : "more"}`, title: `weight ${weight}` }, text);
  node.style.setProperty("--strength", 0.15 + 0.45 * Math.min(Math.abs(weight - 1), 1));
  return node;
}

const remark = (text) => element("div", { className: "remark" }, text);
const more = (count, things) => (count > 0 ? [remark(`${count} more ${things}`)] : []);
const labelled = (className, label, ...children) =>
  element("div", { className }, element("div", { className: "label" }, label), element("div", {}, ...children));

// Takes each turn's tokens from the front of `tokens`.
function episode(row, tokens) {
  const result = ({ text, more: count }) => (text ? [labelled("result", "result", text, ...more(count, "characters"))] : []);
  const parts = row.own_prompt ? [labelled("result", "own prompt", row.own_prompt)] : [];
  row.turns.forEach((turn, i) => {
    const facts = { turn: String(i + 1), reward: number(turn.reward), advantage: number(turn.advantage), state: turn.state };
    const label = Object.entries(facts).filter(([, value]) => value).map((fact) => fact.join(" ")).join(" · ");
    const [head, tail] = [turn.head, turn.tail].map((count) => tokens.splice(0, count));
    const between = more(turn.length - turn.head - turn.tail, "tokens");
    parts.push(...result(row.results[i]), labelled("turn", label, ...head, ...between, ...tail));
  });
  return [...parts, ...result(row.results.at(-1))];
}

function groupRow(row) {
  const tokens = row.tokens.map((text, i) => token(text, row.weights?.[i] ?? 1));
  const completion = element("td", { className: "completion" },
    ...(row.turns ? episode(row, tokens) : [...tokens, ...more(row.length - tokens.length, "tokens")]),
    ...Object.entries(row.notes).map(([name, text]) => remark(`${name}: ${text}`)));
  const trained = row.fate === "trained", verdict = { true: " ✓", false: " ✗" }[row.correct] ?? "";
  const cells = [
    trained ? row.origin : `${row.origin} (${row.fate})`, number(row.reward) + verdict,
    number(row.advantage_before), number(row.advantage),
  ];
  const className = !trained ? "left-out" : row.origin === "policy" ? "" : "injected";
  return element("tr", { className }, ...cells.map((text) => element("td", {}, text)), completion);
}

function showGroup() {
  const index = byId("group").selectedIndex, group = groups[index];
  byId("previous").disabled = index <= 0;
  byId("next").disabled = index >= groups.length - 1;
  byId("prompt").textContent = group?.prompt ?? "This run has no saved group to show.";
  const headers = ["from", "reward", "advantage before", "after", "completion"];
  byId("rows").replaceChildren(group ? table(headers, group.rows.map(groupRow)) : "");
}

// After Back, a browser restores the controls but not the content that they selected. So the page saves their state in
// its history entry, and restores both itself.
const controls = () => [...document.querySelectorAll("select, input")];
const key = (control) => control.id || control.parentNode.textContent;
const setting = (control) => (control.options ? control.selectedOptions[0]?.text : control.checked);
const remember = () => history.replaceState(Object.fromEntries(controls().map((c) => [key(c), setting(c)])), "");

function restore(control) {
  const kept = history.state?.[key(control)];
  control.autocomplete = "off";
  if (!control.options) control.checked = kept ?? control.checked;
  for (const option of control.options ?? []) if (option.text === kept) option.selected = true;
}

data.arms.forEach((arm, index) => {
  const box = element("input", { type: "checkbox", value: index, checked: index < COLOURS, onchange: showCurves });
  const label = element("label", {}, box, element("span", { className: "swatch" }), arm.name);
  label.style.cssText = `--colour: var(--${colourName(index)}); --line: ${dash(index) === "solid" ? "solid" : "dashed"}`;
  byId("arms").append(label);
});
fill("section", data.sections.map(([title]) => title));
fill("run", runs.map(({ arm, run }) => `${arm.name}${run.label}${run.finished ? "" : " (unfinished)"}`));
byId("run").value = Math.max(runs.findIndex(({ run }) => run.groups.some((group) => group.rows.some(isChanged))), 0);
byId("section").onchange = chooseSection;
byId("axis").onchange = matchMedia("(prefers-color-scheme: dark)").onchange = showCurves;
byId("run").onchange = byId("changed").onchange = showRun;
byId("group").onchange = showGroup;
for (const [id, move] of [["previous", -1], ["next", 1]]) {
  byId(id).onclick = () => {
    byId("group").selectedIndex += move;
    showGroup();
    remember();
  };
}
document.onchange = remember;
controls().forEach(restore);
showComparison();
showFindings();
showCurves();
showRun();
restore(byId("group"));
showGroup();
