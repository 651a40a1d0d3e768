// What an operator can do to a job. An action is a button's label, a question, a call, and the same as a command.
// One that is `harsh` may lose work, so its button does not invite a click.

const RESULT_SHOWN_MS = { good: 5000, bad: 15_000 };
let resultTimer;

function showResult(text, tone) {
  clearTimeout(resultTimer);
  byId("outcome").hidden = !text;
  if (!text) return;
  byId("outcome").className = `banner ${tone}`;
  put(byId("outcome-title"), tone === "good" ? "Done:" : "Failed:");
  put(byId("outcome-detail"), text);
  resultTimer = setTimeout(showResult, RESULT_SHOWN_MS[tone]);
}

async function carryOut({ label, question, path, body, method, result }) {
  try {
    await ask(label, element("p", "", question));
    const answer = await call(path, body, method);
    showResult(result ?? answer.detail, "good");
  } catch (error) {
    if (!(error instanceof Cancelled)) showResult(error.message, "bad");
  }
  refresh();
}

function orderAction(job, replica, order) {
  const id = replica.replica_id;
  const member = ["training", "healing", "waiting"].includes(replica.role);
  const warning = member && job.live === 1 ? " It is the last live replica: what it has not saved is lost."
    : member && job.live <= job.settings.min_replicas ? " The job will then have too few replicas, and pause." : "";
  return {
    label: `${order === "kill" ? "Kill" : "Drain"} ${id}`,
    question: (order === "kill" ? `Have ${id} exit at once?` : `Have ${id} finish its step and leave?`) + warning,
    path: `${jobPath(job.job)}/${order}`,
    body: { replica_id: id },
    harsh: order === "kill",
    command: cliCommand(order, job.job, id),
  };
}

function minimumAction(job, minimum) {
  const body = { min_replicas: minimum };
  return {
    label: `Go on with ${count(minimum)}`,
    question: `Lower min_replicas from ${job.settings.min_replicas} to ${minimum}? `
      + "A replica that starts with min_replicas= sets it back.",
    path: jobPath(job.job),
    body,
    method: "PUT",
    result: `min_replicas is now ${minimum}`,
    command: curlCommand("PUT", jobPath(job.job), body),
  };
}

const resetAction = (job) => ({
  label: "Reset the job",
  question: `Give up all ${plural(job.max_step, "step")} of ${job.job}, and start from step 0? This cannot be undone.`,
  path: `${jobPath(job.job)}/reset`,
  body: {},
  harsh: true,
  command: cliCommand("reset", job.job),
});
