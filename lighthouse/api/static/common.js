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

let tokenRequest = null;

// Resolves once a token has been typed. Calls that are refused meanwhile share the one dialog.
function askForToken(why, key) {
  tokenRequest ??= new Promise((resolve, reject) => {
    const input = Object.assign(element("input"), { type: "password", required: true, ariaLabel: "Token" });
    const form = Object.assign(element("form", "", element("p", "", why), input, element("button", "", "Use token")), {
      method: "dialog",
    });
    const dialog = element("dialog", "", form);
    dialog.onclose = () => {
      const token = input.value.trim();
      dialog.remove();
      tokenRequest = null;
      if (!/^[ -~]+$/.test(token)) return reject(new Error(why));
      sessionStorage.setItem(key, token);
      resolve();
    };
    document.body.append(dialog);
    dialog.showModal();
  });
  return tokenRequest;
}

// With a body, it is a POST. Changes use a token of their own, since they may need the admin's.
async function call(path, body) {
  const key = body ? "lighthouse-admin-token" : "lighthouse-token";
  for (;;) {
    const token = sessionStorage.getItem(key) ?? sessionStorage.getItem("lighthouse-token");
    const response = await fetch(base + path, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: { "X-Lighthouse-Page": "1", ...(token && { Authorization: `Bearer ${token}` }) },
      signal: AbortSignal.timeout(10_000),
    }).catch(() => Promise.reject(new Error("The lighthouse does not answer.")));
    const answer = await response.json().catch(() => ({ detail: `The lighthouse answered ${response.status}.` }));
    if (response.ok) return answer;
    if (response.status !== 401 && !(response.status === 403 && token)) throw new Error(answer.detail);
    await askForToken(answer.detail, key);
  }
}
