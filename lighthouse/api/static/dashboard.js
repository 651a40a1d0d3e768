// The list of jobs, and one job. Rows are updated in place, so that a click or a selection survives a refresh.

const REFRESH_MS = 1000;
const PAGE_ROWS = 100;
const STATES = {
  training: ["Training", "good"],
  finished: ["Finished", "good"],
  forming: ["Forming a quorum", "warn"],
  idle: ["Idle", "muted"],
  recovering: ["Recovering", "warn"],
  last_call: ["Last call", "warn"],
  waiting_for_replicas: ["Waiting for replicas", "warn"],
  below_min_replicas: ["Too few replicas", "bad"],
  all_hung: ["Every member hangs", "bad"],
  no_majority: ["No majority", "bad"],
  no_state: ["Nobody holds a whole state", "bad"],
  state_void: ["Reset", "bad"],
  would_lose_progress: ["Progress is at risk", "bad"],
};
const ROLE_TONES = { training: "good", healing: "warn", waiting: "warn", hung: "bad", dead: "bad" };
const EVENT_TONES = {
  failure: "bad", progress_lost: "bad", deadline_missed: "bad", duplicate_id: "bad", heal: "good",
  bad_batch: "warn", bad_weights: "bad", drift: "bad", save_failed: "bad", set_aside: "warn",
};

let rowLimit = PAGE_ROWS;
let latestRefresh = 0;
let timer;

const jobPath = (job) => `/v1/jobs/${encodeURIComponent(job)}`;
const count = (number) => Math.round(number).toLocaleString();
const duration = (s) => (s < 120 ? `${count(s)} s` : s < 7200 ? `${count(s / 60)} min` : `${(s / 3600).toFixed(1)} h`);
const stepText = (step, scriptStep) => (scriptStep == null ? count(step) : `${count(scriptStep)} (sync ${count(step)})`);
const stateOf = (job) => STATES[job.reason.code] ?? [job.reason.code, "warn"];

function chosenJob() {
  const text = location.hash.slice(1);
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

// Makes `parent` hold one child for each item, in order, and keeps those that it has already.
function syncRows(parent, items, keyOf, create, update) {
  const wanted = new Set(items.map(keyOf));
  const rows = new Map([...parent.children].map((row) => [row.key, row]));
  for (const [key, row] of rows) if (!wanted.has(key)) row.remove();
  items.forEach((item, index) => {
    const row = rows.get(keyOf(item)) ?? Object.assign(create(item), { key: keyOf(item) });
    update(row.children, item);
    if (parent.children[index] !== row) parent.insertBefore(row, parent.children[index] ?? null);
  });
}

const cells = (...classNames) => classNames.map((className) => element("td", className));

function showJobs(jobs) {
  byId("no-jobs").hidden = jobs.length > 0;
  const create = ({ job }) => {
    const link = Object.assign(element("a", "", job), { href: `#${encodeURIComponent(job)}` });
    return element("tr", "", element("td", "text", link), ...cells("", "number", "number", "text"));
  };
  syncRows(byId("job-rows"), jobs, (job) => job.job, create, ([, state, step, members, why], job) => {
    put(state, ...stateOf(job));
    put(step, stepText(job.max_step, job.script_step));
    put(members, count(job.quorum_size));
    put(why, job.reason.detail);
  });
}

function showFacts(job) {
  const { totals } = job;
  // A failed collective is left out, since it is nearly always the echo of one of these.
  const failures = ["disconnected", "silent", "hung", "restarted", "rank_gone", "rank_silent"].reduce((sum, cause) => sum + (totals[`failures:${cause}`] ?? 0), 0);
  const facts = [
    ["Step", stepText(job.max_step, job.script_step)],
    ["At this step for", job.stalled_s >= 5 ? duration(job.stalled_s) : "under 5 s"],
    ["Newest save", job.saved ? `${count(job.saved.step)}, ${duration(job.saved.age_s)} ago` : "none"],
    ["Members", `${count(job.quorum_size)} (at least ${count(job.settings.min_replicas)})`],
    ["Replica failures", count(failures)],
    ["Heals", count(totals.heals ?? 0)],
    ["Lost steps", count(totals.lost_steps ?? 0)],
    ["Goodput", job.goodput == null ? "–" : `${(100 * job.goodput).toFixed(1)}%`],
    ...(job.straggler ? [["Straggler", `${job.straggler.replica_id}, ${job.straggler.ratio.toFixed(1)}×`]] : []),
  ];
  const create = ([name]) => element("div", "", element("dt", "", name), element("dd"));
  syncRows(byId("facts"), facts, ([name]) => name, create, ([, value], [, text]) => put(value, text));
}

function orderButton(job, replicaId, order, question) {
  const button = element("button", "", order[0].toUpperCase() + order.slice(1));
  button.onclick = async () => {
    if (!confirm(question)) return;
    const answer = await call(`${jobPath(job)}/${order}`, { replica_id: replicaId }).catch((error) => error);
    show("outcome", answer instanceof Cancelled ? "" : answer.detail ?? answer.message);
    refresh();
  };
  return button;
}

function noteOn(replica) {
  return [
    replica.healing_from && `healing from ${replica.healing_from}`,
    replica.cause,
    replica.slow_ratio && `straggler: computes ${replica.slow_ratio.toFixed(1)} times as long`,
    replica.set_aside && `set aside: ${replica.set_aside}`,
    replica.blocked_s >= 1 && `waiting ${count(replica.blocked_s)} s for peers`,
    replica.order && `told to ${replica.order}`,
  ].filter(Boolean).join(", ");
}

function showReplicas(job, filter) {
  const matching = job.replicas.filter((each) => `${each.replica_id} ${each.role}`.toLowerCase().includes(filter));
  const total = filter ? matching.length : Object.values(job.roles).reduce((sum, each) => sum + each, 0);
  const listed = matching.slice(0, rowLimit);
  const roles = Object.entries(job.roles).filter(([, n]) => n).map(([role, n]) => `${count(n)} ${role}`);
  put(byId("shown"), `Showing ${count(listed.length)} of ${count(total)}. In all: ${roles.join(", ") || "none"}.`);
  byId("more").hidden = listed.length >= total;

  const create = ({ replica_id: id }) => element(
    "tr", "", element("td", "text", id), ...cells("", "number", "number", "number", "text"),
    element(
      "td", "buttons",
      orderButton(job.job, id, "drain", `Have ${id} finish its step and leave?`),
      orderButton(job.job, id, "kill", `Have ${id} exit at once?`),
    ),
  );
  const update = ([, role, step, lag, age, note, buttons], replica) => {
    put(role, replica.role, ROLE_TONES[replica.role] ?? "muted");
    put(step, replica.role === "observer" ? count(replica.script_step ?? 0) : stepText(replica.step, replica.script_step));
    put(lag, count(replica.lag));
    put(age, `${replica.heartbeat_age_s.toFixed(1)} s`);
    put(note, noteOn(replica));
    for (const button of buttons.children) button.disabled = ["dead", "left"].includes(replica.role);
  };
  syncRows(byId("replica-rows"), listed, (each) => `${job.job}/${each.replica_id}`, create, update);
}

function showStacks(groups) {
  byId("stuck").hidden = !groups.length;
  const create = ({ text, waiting, past }) =>
    Object.assign(element("details", "", element("summary"), element("pre", "", text)), { open: !waiting && !past });
  const update = ([summary], { holders, waiting, past }) => {
    const names = holders.map((each) => each.replica_id + (each.rank ? ` (rank ${each.rank})` : "")).join(", ");
    const state = past ? "was stuck" : waiting ? "waiting for peers" : "stuck";
    put(summary, `${names}: ${state} at step ${count(holders[0].step)}`, waiting || past ? "muted" : "bad");
  };
  syncRows(byId("stacks"), groups, (each) => `${each.past} ${each.waiting} ${each.text}`, create, update);
}

function showEvents(events) {
  const create = ({ time, kind, detail }) => element(
    "tr", "", element("td", "number muted", clock(time)), element("td", `text ${EVENT_TONES[kind] ?? ""}`, detail),
  );
  syncRows(byId("event-rows"), events.slice(-30).reverse(), (each) => `${each.number} ${each.time}`, create, () => {});
}

// Fetches the present view's data, and returns the function that draws it.
async function load(name) {
  if (!name) return showJobs.bind(null, (await call("/v1/jobs")).jobs);
  const filter = byId("filter").value.trim().toLowerCase();
  const paths = [`?limit=${filter ? 1_000_000 : rowLimit}`, "/steps", "/events?limit=500"];
  const [job, { steps }, { events }] = await Promise.all(paths.map((path) => call(jobPath(name) + path)));
  return () => {
    const [title, tone] = stateOf(job);
    byId("reason").className = `banner ${tone}`;
    put(byId("reason-title"), `${title}:`);
    put(byId("reason-detail"), job.reason.detail);
    showFacts(job);
    drawPlot(byId("plot"), steps, events);
    const losses = steps.filter((each) => each.loss != null);
    byId("losses").hidden = !losses.length;
    if (losses.length) drawLoss(byId("loss"), losses);
    showStacks(job.stacks);
    showReplicas(job, filter);
    showEvents(events);
  };
}

async function refresh() {
  const [number, name] = [++latestRefresh, chosenJob()];
  const section = byId(name ? "job" : "jobs");
  clearTimeout(timer);
  const outcome = await load(name).catch((error) => error);
  if (number !== latestRefresh) return;
  const failed = outcome instanceof Error;
  if (!(outcome instanceof Cancelled)) timer = setTimeout(refresh, document.hidden ? 10 * REFRESH_MS : REFRESH_MS);
  showProblem(failed ? outcome : null, refresh);
  section.classList.toggle("stale", failed);
  if (failed) return;
  section.hidden = false;
  outcome();
}

function navigate() {
  const name = chosenJob();
  byId("job").hidden = byId("jobs").hidden = true;
  byId("filter").value = "";
  rowLimit = PAGE_ROWS;
  put(byId("crumb"), name && `/ ${name}`);
  document.title = name ? `${name} · Lighthouse` : "Lighthouse";
  show("outcome", "");
  refresh();
}

byId("other-page").href = `${base}/docs`;
byId("filter").oninput = refresh;
byId("more").onclick = () => {
  rowLimit += 10 * PAGE_ROWS;
  refresh();
};
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", refresh);
navigate();
