// The service's page. Text from jobs enters it only as text nodes.
const PAGE_SIZE = 25;
const $ = (selector) => document.querySelector(selector);
const form = $("#submit");
let offset = 0;
let timer;
let latestRefresh = 0;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// XMLHttpRequest, because fetch cannot report an upload's progress.
function request(method, url, body, onProgress) {
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open(method, url);
    call.responseType = "json";
    if (sessionStorage.token) call.setRequestHeader("Authorization", `Bearer ${sessionStorage.token}`);
    if (onProgress) call.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    call.onerror = () => reject(new Error("The service does not answer."));
    call.onload = () => {
      $("#login").hidden = call.status !== 401;
      if (call.status < 300) resolve(call.response);
      else if (call.status === 401) reject(new Error(sessionStorage.token ? "That token is wrong." : "Sign in first."));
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
  refresh();
}

function showChoices() {
  for (const part of form.querySelectorAll("[data-kinds]")) {
    part.hidden = !part.dataset.kinds.split(" ").includes(form.elements.kind.value);
    for (const input of part.querySelectorAll("input, select")) input.disabled = part.hidden;
  }
  for (const drop of form.querySelectorAll(".drop")) {
    const title = drop.querySelector("b");
    title.textContent = drop.querySelector("input").files[0]?.name ?? title.dataset.empty;
  }
}

async function submit() {
  const query = new URLSearchParams();
  const body = new FormData();
  let size = 0;
  for (const [name, value] of new FormData(form)) {
    if (value instanceof File) {
      if (value.name) body.append(name, value);
      size += value.size;
    } else {
      const values = ["include", "exclude"].includes(name) ? value.split(/\s+/) : [value.trim()];
      for (const item of values.filter(Boolean)) query.append(name, item);
    }
  }
  if (!size && !query.has("path")) throw new Error("Choose a dump first.");
  if (size > form.dataset.maxUpload) throw new Error("That is too large to upload; name it by its path instead.");
  const bar = $("#upload");
  const start = form.querySelector("button");
  [bar.hidden, start.disabled] = [false, true];
  try {
    await request("POST", `jobs?${query}`, size ? body : null, (share) => (bar.value = share));
  } finally {
    [bar.hidden, start.disabled] = [true, false];
  }
  for (const input of form.querySelectorAll(".dump input")) input.value = "";
  showChoices();
  offset = 0;
}

function outcome({ state, error, result, progress, kind }) {
  if (error) return [element("span", { className: "error" }, error)];
  if (result) {
    const found = { overflow: "Found an overflow", compare: "The dumps differ" }[kind] ?? "Found a fault";
    const verdict = [["pass", "Nothing found"], ["error", found], ["warning", "No verdict"]];
    const [className, text] = verdict[result.exit_status];
    const counts = Object.entries(result.counts).filter(([, calls]) => calls).reverse();
    return [
      kind === "graph" && !result.exit_status ? "" : element("b", { className }, text),
      ...counts.map(([status, calls]) => element("span", { className: `badge ${status}` }, `${calls} ${status}`)),
      element("small", {}, result.verdict ?? ""),
      element("small", { className: "muted" }, result.tested),
    ];
  }
  const calls = progress.total ? `${progress.done} of ${progress.total} calls` : "";
  if (state !== "running") return [calls];
  return [element("progress", progress.total ? { max: progress.total, value: progress.done } : {}), calls];
}

function cells(job) {
  const links = (job.result?.files ?? []).map((name) => {
    const target = /\.(html|svg|json)$/.test(name) ? "_blank" : "";
    return element("a", { href: `shared/${job.id}/${job.key}/${encodeURIComponent(name)}`, target }, name);
  });
  links.sort((a, b) => b.text.endsWith(".html") - a.text.endsWith(".html"));
  const options = Object.entries(job.options).map(([name, value]) => `${name}=${value}`);
  const sent = new Date(job.created).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  const colour = { done: "pass", failed: "error", running: "warning" }[job.state] ?? "SKIP";
  const remove = () => confirm("Delete this job and its results?") && request("DELETE", `jobs/${job.id}`);
  const cancel = () => request("POST", `jobs/${job.id}/cancel`);
  const onclick = () => attempt(job.finished ? remove : cancel);
  const detail = element("div", { className: "muted mono" }, [job.kind, ...options].join(" "));
  return [
    element("td", { className: "state muted", title: job.id }, sent),
    element("td", { className: "name" }, job.dumps.join(" against "), detail),
    element("td", { className: "state" }, element("span", { className: `badge ${colour}` }, job.state)),
    element("td", { className: "outcome" }, ...outcome(job)),
    element("td", { className: "files" }, ...links),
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
  $("#offline").textContent = failed ? answer.message : "";
  if (!failed) showJobs(answer);
  timer = setTimeout(refresh, !failed && answer.some((job) => !job.finished) ? 500 : 3000);
}

function turnPage(pages) {
  offset = Math.max(0, offset + pages * PAGE_SIZE);
  refresh();
}

form.onchange = showChoices;
form.onsubmit = (event) => {
  event.preventDefault();
  attempt(submit);
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = event.target.elements.token.value.replace(/[^!-~]/g, "");
  refresh();
};
$("#newer").onclick = () => turnPage(-1);
$("#older").onclick = () => turnPage(1);
// A file dropped anywhere on the page is the dump; otherwise the browser would leave the page to show it.
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  (event.target.type === "file" ? event.target : form.elements.file).files = event.dataTransfer.files;
  showChoices();
};
showChoices();
refresh();
