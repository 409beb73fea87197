// The service's page. Text from jobs enters it only as text nodes.
import { asUpload, checkReadable, dropped, isOneDump, nameOf, picked } from "./dumps.js";

const PAGE_SIZE = 25;
const $ = (selector) => document.querySelector(selector);
const form = $("#submit");
const chosen = new Map(); // the entries of each dump, by its form field
let offset = 0;
let timer;
let latestRefresh = 0;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showSignedIn(signedIn) {
  $("#login").hidden = signedIn;
  $("#signed-in").hidden = !signedIn;
  $("#logout").hidden = !(signedIn && sessionStorage.token);
  $("#refused").textContent = !signedIn && sessionStorage.token ? "That token is wrong." : "";
}

// XMLHttpRequest, because fetch cannot report an upload's progress.
function request(method, url, body, call = new XMLHttpRequest()) {
  const { token } = sessionStorage;
  return new Promise((resolve, reject) => {
    call.open(method, url);
    call.responseType = "json";
    if (token) call.setRequestHeader("Authorization", `Bearer ${token}`);
    call.onerror = () => reject(new Error("The service does not answer."));
    call.onabort = () => reject(new Error("The upload was stopped."));
    call.onload = () => {
      if (token === sessionStorage.token) showSignedIn(call.status !== 401);
      if (call.status < 300) resolve(call.response);
      else if (call.status === 401) reject(new Error(""));
      else reject(new Error(call.response?.detail ?? `The service answered ${call.status}.`));
    };
    call.send(body);
  });
}

async function attempt(action) {
  $("#problem").textContent = "";
  try {
    await action();
  } catch (error) {
    $("#problem").textContent = error.message;
  }
  showChoices();
  refresh();
}

function isSet(input) {
  if (input.type === "checkbox") return input.checked;
  return input.tagName === "SELECT" ? input.selectedIndex > 0 : input.value.trim() !== "";
}

function showChoices() {
  for (const part of form.querySelectorAll("[data-kinds]")) {
    part.hidden = !part.dataset.kinds.split(" ").includes(form.elements.kind.value);
    for (const input of part.querySelectorAll("input, select")) input.disabled = part.hidden;
  }
  for (const drop of form.querySelectorAll(".drop")) {
    const [title, entries] = [drop.querySelector("b"), chosen.get(drop.querySelector("input").name)];
    title.textContent = entries ? nameOf(entries) : title.dataset.empty;
  }
  const [standard] = form.elements.standard.selectedOptions;
  $("#meaning").textContent = `Standard ${standard.value}: ${standard.title}.`;
  const inForce = [...form.querySelectorAll("details [name]:enabled")].filter(isSet);
  $("#in-force").textContent = inForce.map(({ name, value }) => `${name}=${value}`).join(" ");
}

function choose(field, entries) {
  chosen.set(field, entries);
  const path = form.elements[field].closest(".dump").querySelector("[name=path]");
  if (path) path.value = "";
}

function chooseDropped(field, items) {
  const comparing = form.elements.kind.value === "compare";
  if (items.length === 1 || isOneDump(items)) return choose(field, items.flat());
  const advice = comparing ? "Drop each dump on its own box." : "Drop one dump, or the folder that holds them all.";
  throw new Error(`You dropped ${items.length} files or folders. ${advice}`);
}

function queryOf(values) {
  const query = new URLSearchParams();
  for (const [name, value] of values) {
    if (value instanceof File) continue;
    const isList = ["include", "exclude", "map"].includes(name);
    const items = isList ? value.replace(/\s*=\s*/g, "=").split(/[\s,;，；、]+/) : [value.trim()];
    for (const item of items.filter(Boolean)) query.append(name, item);
  }
  return query;
}

// The dumps to upload, by field; none where they are named by their paths.
function uploadsFor(query) {
  const nouns = { file: "a dump", ...(query.get("kind") === "compare" && { golden: "the golden dump" }) };
  const uploads = new Map([...chosen].filter(([field]) => field in nouns));
  for (const [field, noun] of Object.entries(nouns)) {
    const path = form.elements[field].closest(".dump").querySelector("[name=path]")?.value.trim();
    if (!uploads.has(field) && !path) throw new Error(`Choose ${noun} first.`);
  }
  if (uploads.size && query.has("path")) throw new Error("Upload both dumps, or give the paths of both.");
  for (const entries of uploads.values()) {
    if (!entries.some(({ file }) => file?.size)) throw new Error(`${nameOf(entries)} is empty.`);
  }
  return uploads;
}

async function submit() {
  const query = queryOf(new FormData(form));
  const uploads = uploadsFor(query);
  const body = new FormData();
  for (const [field, entries] of uploads) body.append(field, asUpload(entries));
  const size = [...body.values()].reduce((sum, file) => sum + file.size, 0);
  if (size > form.dataset.maxUpload) throw new Error("That is too large to upload. Send fewer ranks, or give its path.");
  const call = new XMLHttpRequest();
  call.upload.onprogress = (event) => ($("#upload").value = event.loaded / event.total);
  $("#uploading button").onclick = () => call.abort();
  [$("#uploading").hidden, $("#start").disabled] = [!size, true];
  try {
    await request("POST", `jobs?${query}`, size ? body : null, call);
  } catch (error) {
    if (!call.status) await checkReadable([...uploads.values()].flat());
    throw error;
  } finally {
    [$("#uploading").hidden, $("#start").disabled] = [true, false];
  }
  // What was chosen or typed meanwhile is for the next job.
  for (const [field, entries] of uploads) if (chosen.get(field) === entries) chosen.delete(field);
  for (const input of form.querySelectorAll("[name=path], [name=label]")) {
    if (query.getAll(input.name).includes(input.value.trim())) input.value = "";
  }
  offset = 0;
}

function headline({ kind, result }) {
  if (result.exit_status === 2) return ["warning", "No verdict"];
  if (result.exit_status) return ["error", { overflow: "Found an overflow", compare: "The dumps differ" }[kind] ?? "Found a fault"];
  if (result.counts.warning) return ["warning", "Found warnings"];
  if (result.unmatched?.length) return ["warning", "A pattern matches no call"];
  return ["pass", kind === "graph" ? "Drawn" : "Nothing found"];
}

function outcome(job) {
  const { state, error, result, progress } = job;
  if (error) return [element("span", { className: "error" }, error)];
  if (result) {
    const [className, text] = headline(job);
    const counts = Object.entries(result.counts).filter(([, calls]) => calls).reverse();
    return [
      element("b", { className }, text),
      ...counts.map(([status, calls]) => element("span", { className: `badge ${status}` }, `${calls} ${status}`)),
      element("small", {}, result.verdict ?? ""),
      element("small", { className: "muted" }, result.tested),
    ];
  }
  const { done, total } = progress;
  const calls = total ? `${done} of ${total} calls` : "";
  if (state !== "running") return calls ? [calls] : [];
  if (total && done === total) return [element("progress"), `${calls} judged; writing scripts and reports`];
  return [element("progress", total ? { max: total, value: done } : {}), calls];
}

function cells(job) {
  const links = (job.result?.files ?? []).map((name) => {
    const target = /\.(html|svg|json)$/.test(name) ? "_blank" : "";
    return element("a", { href: `shared/${job.id}/${job.key}/${encodeURIComponent(name)}`, target }, name);
  });
  links.sort((a, b) => b.text.endsWith(".html") - a.text.endsWith(".html"));
  const options = Object.entries(job.options).map(([name, value]) => `${name}=${value}`);
  const sent = new Date(job.created).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
  const dumps = job.dumps.join(" against ");
  const colour = { failed: "error", running: "warning" }[job.state] ?? "SKIP";
  const question = `Delete the ${job.kind} of ${job.label || dumps} from ${sent} (job ${job.id}), and its results?`;
  const remove = () => confirm(question) && request("DELETE", `jobs/${job.id}`);
  const cancel = () => request("POST", `jobs/${job.id}/cancel`);
  const onclick = () => attempt(job.finished ? remove : cancel);
  const detail = element("div", { className: "muted mono" }, [job.kind, ...options].join(" "));
  return [
    element("td", { className: "state muted wide" }, sent, element("div", { className: "mono" }, job.id)),
    element("td", { className: "name" }, job.label ? element("div", {}, element("b", {}, job.label)) : "", dumps, detail),
    element("td", { className: "state" }, element("span", { className: `badge ${colour}` }, job.state)),
    element("td", { className: "outcome wide" }, ...outcome(job)),
    element("td", { className: "files wide" }, ...links),
    element("td", {}, element("button", { onclick }, job.finished ? "Delete" : "Cancel")),
  ];
}

// Only what changed is replaced, so that a refresh takes away no click, focus or selection.
function showJobs(jobs) {
  const body = $("#jobs tbody");
  const rows = jobs.slice(0, PAGE_SIZE).map((job) => {
    const row = document.getElementById(job.id) ?? element("tr", { id: job.id });
    cells(job).forEach((cell, column) => {
      if (!row.cells[column]) row.append(cell);
      else if (!row.cells[column].isEqualNode(cell)) row.cells[column].replaceWith(cell);
    });
    return row;
  });
  if (rows.length !== body.rows.length || rows.some((row, i) => row !== body.rows[i])) body.replaceChildren(...rows);
  $("#jobs").hidden = !rows.length;
  $("#none").hidden = rows.length > 0;
  $("#newer").hidden = offset === 0;
  $("#older").hidden = jobs.length <= PAGE_SIZE;
}

async function refresh() {
  const mine = ++latestRefresh;
  clearTimeout(timer);
  const answer = await request("GET", `jobs?limit=${PAGE_SIZE + 1}&offset=${offset}`).catch((error) => error);
  if (mine !== latestRefresh) return;
  const failed = answer instanceof Error;
  if (!failed && !answer.length && offset) return turnPage(-1);
  $("#offline").textContent = failed ? answer.message : "";
  if (!failed) showJobs(answer);
  timer = setTimeout(refresh, !failed && answer.some((job) => !job.finished) ? 500 : 3000);
}

function turnPage(pages) {
  offset = Math.max(0, offset + pages * PAGE_SIZE);
  refresh();
}

for (const dump of form.querySelectorAll(".dump")) {
  const [file, folder] = dump.querySelectorAll("[type=file]");
  dump.querySelector(".folder").onclick = () => folder.click();
  file.onchange = folder.onchange = ({ target }) => {
    if (target.files.length) choose(file.name, picked(target.files));
    target.value = ""; // so that choosing the same file again is a change too
  };
  dump.querySelector("[name=path]")?.addEventListener("input", () => chosen.delete(file.name));
}
form.onchange = form.oninput = showChoices;
// After Back, the browser fills the form in again without an event of its own.
window.onpageshow = () => setTimeout(showChoices);
form.onsubmit = (event) => {
  event.preventDefault();
  attempt(submit);
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = event.target.elements.token.value.replace(/[^!-~]/g, "");
  event.target.reset();
  refresh();
};
$("#logout").onclick = () => {
  sessionStorage.removeItem("token");
  location.reload();
};
$("#newer").onclick = () => turnPage(-1);
$("#older").onclick = () => turnPage(1);
// What is dropped anywhere on the page is the dump; otherwise the browser would leave the page to show it.
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  const field = event.target.closest(".dump")?.querySelector("[type=file]").name ?? "file";
  attempt(async () => chooseDropped(field, await dropped(event.dataTransfer)));
};
showChoices();
refresh();
