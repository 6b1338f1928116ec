// The login, the calls that carry it, and moving to another broker when this one has gone.

const PATIENCE_MS = 8000;
const ACTION_PATIENCE_MS = 120000;
const PROBE_MS = 1500;

export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status; // 0 if there was no answer
  }
}

async function call(method, name, query, token = localStorage.getItem("token")) {
  const signal = AbortSignal.timeout(method === "GET" ? PATIENCE_MS : ACTION_PATIENCE_MS);
  let response, text;
  try {
    const headers = { Authorization: `Bearer ${token}` };
    response = await fetch(`/api/${name}?${new URLSearchParams(query)}`, { method, headers, signal, credentials: "omit" });
    text = await response.text();
  } catch {
    const doubt = method === "GET" ? "" : " The action may or may not have taken effect.";
    throw new Failure(`the broker that serves this page does not answer.${doubt}`, 0);
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  if (!response.ok) throw new Failure(isJson ? JSON.parse(text).error : text || response.statusText, response.status);
  return JSON.parse(text);
}

export const get = (name, query) => call("GET", name, query);
export const post = (name, query) => call("POST", name, query);

// A link's token is in its fragment, which no server sees. It is taken out of the address bar at once.
export async function takeLink() {
  if (!location.hash.startsWith("#login=")) return;
  const fields = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", `#/${fields.get("page") ?? ""}`);
  try {
    // Any site can open a link, so a bad one must not replace a good login.
    await call("GET", "login", {}, fields.get("login"));
    localStorage.setItem("token", fields.get("login"));
  } catch (failure) {
    if (!(failure instanceof Failure)) throw failure;
  }
}

export const hasToken = () => localStorage.getItem("token") !== null;

let others = {};

export function logOut() {
  others = {};
  localStorage.removeItem("token");
}

export async function learnOtherBrokers(own) {
  others = await get("links");
  delete others[own];
}

export async function moveToAnotherBroker() {
  const probe = async (link) => {
    const options = { mode: "no-cors", credentials: "omit", signal: AbortSignal.timeout(PROBE_MS) };
    await fetch(new URL("/healthz", link), options);
    return link;
  };
  const link = await Promise.any(Object.values(others).map(probe)).catch(() => null);
  if (link) location.replace(`${link}&${new URLSearchParams({ page: location.hash.slice(2) })}`);
  return Boolean(link);
}
