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

// Each tab has its own sessionStorage, which outlasts a reload.
let token = sessionStorage.getItem("token");
let others = {}; // by broker, a link with the same login

async function call(method, name, query, { patienceMs, keepalive = false }) {
  const signal = AbortSignal.timeout(patienceMs);
  let response, text;
  try {
    const headers = { Authorization: `Bearer ${token}` };
    const options = { method, headers, signal, keepalive, credentials: "omit" };
    response = await fetch(`/api/${name}?${new URLSearchParams(query)}`, options);
    text = await response.text();
  } catch {
    const doubt = method === "GET" ? "" : " The action may or may not have taken effect.";
    throw new Failure(`the broker that serves this page does not answer.${doubt}`, 0);
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  if (!response.ok) throw new Failure(isJson ? JSON.parse(text).error : text || response.statusText, response.status);
  return JSON.parse(text);
}

export const get = (name, query) => call("GET", name, query, { patienceMs: PATIENCE_MS });
export const post = (name, query) => call("POST", name, query, { patienceMs: ACTION_PATIENCE_MS });

export const hasToken = () => token !== null;

// Whatever is under way for the login finds it gone, and so can neither show it nor move with it.
export function forgetLogin() {
  token = null;
  others = {};
  sessionStorage.removeItem("token");
}

export const isLink = () => location.hash.startsWith("#login=");

// A link replaces the tab's login, whether or not the broker will accept it. Its token is in its fragment, which no
// server sees, and is taken out of the address bar at once. This returns whether the link came only to log out.
export function takeLink() {
  if (!isLink()) return false;
  const fields = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", `#/${fields.get("page") ?? ""}`);
  token = encodeURI(fields.get("login")); // a mangled link must still fit in a header, to be refused
  sessionStorage.setItem("token", token);
  return fields.has("logout");
}

// Returns "everywhere", "partly" if some broker has yet to hear of it, "refused" if it was not valid, or "nowhere".
export async function logOut() {
  const links = Object.values(others);
  const answer = call("POST", "logout", {}, { patienceMs: PATIENCE_MS, keepalive: true });
  forgetLogin();
  try {
    return (await answer).everywhere ? "everywhere" : "partly";
  } catch (failure) {
    if (!(failure instanceof Failure)) throw failure;
    const link = await firstThatAnswers(links);
    if (link) await leaveFor(`${link}&logout`);
    return failure.status === 401 ? "refused" : "nowhere";
  }
}

export async function learnOtherBrokers(own) {
  const links = await get("links");
  delete links[own];
  if (hasToken()) others = links;
}

// This returns only if there is none to move to. The login goes along, and no copy stays behind.
export async function moveToAnotherBroker() {
  const link = await firstThatAnswers(Object.values(others));
  if (link && hasToken()) await leaveFor(`${link}&${new URLSearchParams({ page: location.hash.slice(2) })}`);
}

function firstThatAnswers(links) {
  const probe = async (link) => {
    const options = { mode: "no-cors", credentials: "omit", signal: AbortSignal.timeout(PROBE_MS) };
    await fetch(new URL("/healthz", link), options);
    return link;
  };
  return Promise.any(links.map(probe)).catch(() => null);
}

function leaveFor(link) {
  forgetLogin();
  location.replace(link);
  return new Promise(() => {});
}
