// Commands that can be pasted into a POSIX shell. Every name in one is quoted, and no token is written out.

const address = location.origin + base;
const jobPath = (job) => `/v1/jobs/${encodeURIComponent(job)}`;
const quote = (word) => (/^[\w@%+:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function cliCommand(verb, ...names) {
  const endOfOptions = names.some((name) => name.startsWith("-")) ? ["--"] : [];
  return ["lighthouse", verb, "--url", address, ...endOfOptions, ...names].map(quote).join(" ");
}

// `tokenVariable` names the environment variable that holds the token, if the service needs one.
function curlCommand(method, path, body, tokenVariable = sessionStorage.getItem(TOKEN) && "LIGHTHOUSE_TOKEN") {
  return [
    "curl",
    method !== (body ? "POST" : "GET") && `-X ${method}`,
    tokenVariable && `-H "Authorization: Bearer $${tokenVariable}"`,
    body && `-d ${quote(JSON.stringify(body))}`,
    quote(address + path),
  ].filter(Boolean).join(" ");
}

const trainerCommand = (job) => `LIGHTHOUSE_URL=${quote(address)} LIGHTHOUSE_JOB=${quote(job)} python train.py`;

function commandView(command) {
  const code = element("code", "", command);
  const copy = button("Copy", () => {
    getSelection().selectAllChildren(code);
    // navigator.clipboard is missing over plain HTTP, which is how most clusters reach this page.
    if (!document.execCommand("copy")) return;
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  });
  return element("div", "command", code, copy);
}
