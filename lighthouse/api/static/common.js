// What both pages need. Text from the service only ever becomes text nodes, never markup.

const base = location.pathname.replace(/\/docs\/?$|\/+$/, "");
const byId = (id) => document.getElementById(id);

function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function show(id, text) {
  byId(id).hidden = !text;
  byId(id).textContent = text ?? "";
}

function put(node, text, className) {
  if (node.textContent !== text) node.textContent = text;
  if (className !== undefined) node.className = className;
}

const button = (label, onclick, className) => Object.assign(element("button", className, label), { type: "button", onclick });

class Cancelled extends Error {}

const failure = (message, code) => Object.assign(new Error(message), { code });

// A modal question. Only its submit button resolves it: Esc and Cancel reject it, whatever has been typed.
function ask(label, ...content) {
  return new Promise((resolve, reject) => {
    const cancel = button("Cancel", () => dialog.close());
    const form = element("form", "", ...content, element("p", "choices", cancel, element("button", "primary", label)));
    const dialog = element("dialog", "", form);
    form.onsubmit = (event) => {
      event.preventDefault();
      dialog.remove();
      resolve();
    };
    dialog.onclose = () => {
      dialog.remove();
      reject(new Cancelled("A token is needed."));
    };
    document.body.append(dialog);
    dialog.showModal();
  });
}

const TOKEN = "lighthouse-token";
const ADMIN_TOKEN = "lighthouse-admin-token";
const tokenRequests = {};

// Resolves once a token has been typed. Calls that are refused meanwhile share the one dialog.
function askForToken(key, why, typedBefore) {
  const input = Object.assign(element("input"), {
    type: "password", required: true, ariaLabel: "Token", pattern: " *[!-~][ -~]*", title: "One line of ASCII",
  });
  const refused = typedBefore ? [element("p", "bad", "That token was refused. Try another, or cancel.")] : [];
  return (tokenRequests[key] ??= ask("Use token", ...refused, element("p", "", why), input)
    .then(() => sessionStorage.setItem(key, input.value.trim()))
    .finally(() => delete tokenRequests[key]));
}

// Changes use a token of their own, since they may need the admin's.
async function call(path, body, method = "GET", headers = {}) {
  const key = method === "GET" ? TOKEN : ADMIN_TOKEN;
  const stored = () => sessionStorage.getItem(key) ?? sessionStorage.getItem(TOKEN);
  for (let typed = false; ; typed = true) {
    const token = stored();
    const response = await fetch(base + path, {
      method,
      body: body && JSON.stringify(body),
      headers: { ...headers, "X-Lighthouse-Page": "1", ...(token && { Authorization: `Bearer ${token}` }) },
      signal: AbortSignal.timeout(10_000),
    }).catch(() => Promise.reject(failure("The lighthouse does not answer.", "no_answer")));
    const answer = await response.json().catch(() => {
      if (response.ok) throw failure("The lighthouse's answer was cut short, or is not JSON.", "no_answer");
      return { detail: `The lighthouse answered ${response.status}.`, code: "no_answer" }; // A proxy's page.
    });
    if (response.ok) return answer;
    if (response.status !== 401 && !(response.status === 403 && token)) throw failure(answer.detail, answer.code);
    if (token !== stored()) continue; // Another token was typed while this call was on its way.
    if (key === ADMIN_TOKEN) sessionStorage.removeItem(key);
    await askForToken(key, answer.detail, typed);
  }
}

// Says why the page has no data. If the token dialog was cancelled, it offers to ask again.
function showProblem(error, retry) {
  show("problem", error?.message);
  if (error instanceof Cancelled) byId("problem").append(" ", button("Enter a token", retry));
}
