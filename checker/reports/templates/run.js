"use strict";
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const CALLS_PER_PAGE = 100, GROUPS_AT_ONCE = 50, FINDINGS_AT_ONCE = 3, OPEN_GROUPS = 5, OVERVIEW_ROWS = 25;
// By bin: blues within the limit, yellow to dark red over it, purple for NaN and infinity.
const COLOURS = ["#e3edf7", "#bcd5ec", "#8bb6dd", "#fdd870", "#fdb24c", "#fb8a3c", "#f25c2c", "#dc2f24", "#b81226", "#8e0626", "#5e041c", "#8a3ffc"];
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 0 }).format;
const whole = new Intl.NumberFormat("en").format;
const BINS = [...data.edges.map(edge => edge < 1 ? `1/${1 / edge}` : short(edge)), "more", "NaN"];

// Strings become text nodes, so nothing from a dump is ever read as HTML.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}
const badge = status => status && make("span", { className: `badge ${status}` }, status);
const muted = text => make("span", { className: "muted" }, text);
const figure = (caption, content) => make("figure", {}, make("figcaption", {}, caption), content);

function appendSome(parent, items, step, build, start = 0) {
  parent.append(...items.slice(start, start + step).map((item, i) => build(item, start + i)));
  const left = items.length - start - step;
  if (left <= 0) return;
  const more = make("p", {}, make("button", {}, `Show more (${whole(left)} left)`));
  more.firstChild.onclick = () => { more.remove(); appendSome(parent, items, Math.max(step, 20), build, start + step); };
  parent.append(more);
}

function errorMap(grid) {
  const canvas = make("canvas", { width: grid[0].length, height: grid.length, role: "img", ariaLabel: "Map of the errors" });
  const pen = canvas.getContext("2d");
  grid.forEach((row, y) => [...row].forEach((digit, x) => {
    pen.fillStyle = COLOURS[parseInt(digit, 16)];
    pen.fillRect(x, y, 1, 1);
  }));
  return figure("Where: the last axis runs across, the others down", canvas);
}

function histogram(counts) {
  const tallest = Math.log1p(Math.max(1, ...counts));
  const bars = counts.map((count, bin) => make(
    "div", { className: data.edges[bin - 1] === 1 ? "first-over" : "", title: `${whole(count)} elements` },
    count && short(count),
    make("i", { style: `height: ${112 * Math.log1p(count) / tallest}px; background: ${COLOURS[bin]}` }),
    muted(BINS[bin]),
  ));
  return figure("How large: elements by error, up to this many times the limit", make("div", { className: "histogram" }, ...bars));
}

function metricsTable(values) {
  const names = ["Share of budget", "Max abs. error", "Max rel. error", "Max ULP", "Cosine"];
  const text = (value, i) => {
    if (names[i] === "Max rel. error" && value === 0 && values[1] !== 0) return "none: 0 was expected";
    return typeof value === "string" ? value : String(+value.toPrecision(names[i] === "Cosine" ? 8 : 3));
  };
  return figure("Metrics", make("table", {}, ...values.map((value, i) =>
    make("tr", {}, make("td", {}, names[i]), make("td", { className: "number" }, text(value, i))))));
}

function outputView({ title, message, picture, metrics }) {
  const drawn = picture && picture.grid.length ? [errorMap(picture.grid), histogram(picture.histogram)] : [];
  return make("div", {}, make("p", {}, make("b", {}, title + ". "), message),
    make("div", { className: "figures" }, ...drawn, metrics && metricsTable(metrics)));
}

function findingView(finding) {
  const others = finding.calls.length - 1;
  const facts = [
    ["Likely cause", finding.cause && make("b", {}, finding.cause)],
    ["Arguments", finding.arguments && make("code", {}, finding.arguments)],
    ["Called at", finding.source && make("code", {}, finding.source)],
    ["Script", finding.repro && make("a", { href: "./" + encodeURI(finding.repro), className: "mono" }, finding.repro)],
    ["Notes", finding.notes.join("; ")],
    ["Also in", others && finding.calls.slice(1, 5).join(", ") + (others > 4 ? ` and ${whole(others - 4)} more` : "")],
  ].filter(([, value]) => value);
  const view = make("div", { className: "finding" },
    make("p", {}, badge(finding.status), " ", make("code", {}, finding.calls[0]), " ",
      muted(finding.direction + (finding.known ? ", known from the baseline" : ""))),
    !finding.outputs.length && make("p", {}, finding.message),
    make("dl", {}, ...facts.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)])));
  appendSome(view, finding.outputs, FINDINGS_AT_ONCE, outputView);
  return view;
}

const callsOf = group => `${whole(group.calls)} of ${whole(group.total)} call${group.total === 1 ? "" : "s"}`;

function overviewRow(group) {
  const [first] = group.findings, directions = new Set(group.findings.map(finding => finding.direction));
  const what = first.cause ?? first.message;
  return make("tr", {},
    make("td", {}, badge(group.status)),
    make("td", {}, make("button", { onclick: () => goTo(group) }, group.api)),
    make("td", { className: "number" }, callsOf(group)),
    make("td", { className: "muted" }, [...directions].sort().reverse().join(", ")),
    make("td", { className: "wide" }, first.known && muted("Known from the baseline. "), what.length > 160 ? what.slice(0, 160) + "…" : what));
}

function showOverview(rows) {
  byId("overview").querySelector("tbody").replaceChildren(...data.groups.slice(0, rows).map(overviewRow));
  if (rows >= data.groups.length) return;
  const all = make("button", {}, `Show all ${whole(data.groups.length)} APIs`);
  all.onclick = () => { all.remove(); showOverview(Infinity); };
  byId("overview").append(all);
}

function goTo(group) {
  byId("search").value = byId("status").value = "";
  const position = data.groups.indexOf(group);
  applyFilters(position + 1);
  const view = byId("findings").children[position];
  view.open = true;
  view.scrollIntoView();
}

function groupView(group, position) {
  const worst = group.findings[0];
  const view = make("details", { className: "card group" }, make("summary", {},
    badge(group.status), make("b", {}, group.api),
    muted(callsOf(group)),
    worst.known && muted("known from the baseline"), worst.cause && make("span", {}, worst.cause)));
  const fill = () => view.childElementCount === 1 && appendSome(view, group.findings, FINDINGS_AT_ONCE, findingView);
  view.ontoggle = fill;
  if (position < OPEN_GROUPS) { view.open = true; fill(); }
  return view;
}

let matches = [], page = 0;

function showCalls() {
  const start = page * CALLS_PER_PAGE, rows = matches.slice(start, start + CALLS_PER_PAGE);
  byId("calls").replaceChildren(...rows.map(call => {
    const [forward, backward, message] = data.outcomes[data.outcomeOf[call]];
    return make("tr", {}, make("td", { className: "mono wide" }, data.names[call]),
      make("td", {}, badge(forward)), make("td", {}, badge(backward)), make("td", { className: "wide" }, message));
  }));
  byId("shown").textContent = rows.length ? `${whole(start + 1)} to ${whole(start + rows.length)} of ${whole(matches.length)}` : "No call matches.";
  byId("previous").disabled = page === 0;
  byId("next").disabled = start + CALLS_PER_PAGE >= matches.length;
}

// Whether a text holds the query's parts in order; a star stands between them.
function matcher(query) {
  const parts = query.trim().toLowerCase().split("*").filter(Boolean);
  return text => {
    const lower = parts.length ? text.toLowerCase() : "";
    let at = 0;
    return parts.every(part => {
      at = lower.indexOf(part, at);
      if (at < 0) return false;
      at += part.length;
      return true;
    });
  };
}

const textsOf = finding => [
  finding.message, finding.cause ?? "", finding.source, finding.arguments, finding.direction, ...finding.notes,
  ...finding.outputs.flatMap(output => [output.title, output.message]),
];

function applyFilters(leastGroups = 0) {
  const has = matcher(byId("search").value), status = byId("status").value;
  const groups = [], callsOfFindings = new Set();
  for (const group of data.groups) {
    const findings = group.findings.filter(finding => {
      const described = has(group.api) || textsOf(finding).some(has);
      if (described) finding.calls.forEach(call => callsOfFindings.add(call));
      return (!status || finding.status === status) && (described || finding.calls.some(has));
    });
    if (findings.length) groups.push({ ...group, findings });
  }
  byId("findings").replaceChildren(groups.length ? "" : muted(data.groups.length ? "No finding matches." : "None."));
  appendSome(byId("findings"), groups, Math.max(GROUPS_AT_ONCE, leastGroups), groupView);

  // As in the tiles, a call has the status of its worse direction.
  const inStatus = data.outcomes.map(([forward, backward]) =>
    !status || status === ["error", "warning", "pass", "SKIP"].find(each => each === forward || each === backward));
  const inMessage = data.outcomes.map(outcome => has(outcome[2]));
  matches = [];
  data.outcomeOf.forEach((outcome, call) => {
    const name = data.names[call];
    if (inStatus[outcome] && (inMessage[outcome] || has(name) || callsOfFindings.has(name))) matches.push(call);
  });
  page = 0;
  showCalls();
}

// After Back, the browser fills the controls in again without an event of their own.
window.onpageshow = () => setTimeout(() => (byId("search").value || byId("status").value) && applyFilters());
byId("search").oninput = byId("status").onchange = () => applyFilters();
byId("previous").onclick = () => { page--; showCalls(); };
byId("next").onclick = () => { page++; showCalls(); };
if (data.groups.length) showOverview(OVERVIEW_ROWS);
applyFilters();
