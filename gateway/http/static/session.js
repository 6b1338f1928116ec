// The login, the calls that carry it, and moving to another broker when this one has gone.

import { queryString } from "./format.js";

const PATIENCE_MS = 8000;
const ACTION_PATIENCE_MS = 120000;
const PROBE_MS = 1500;
const BUSY_PAUSE_MS = 200;
// A broker that has just started takes calls a moment before it serves its dashboard.
const LINKS_SETTLE_MS = 5000;

export class Failure extends Error {
  constructor(message, status, isRefusal = false) {
    super(message);
    this.status = status; // 0 if there was no answer
    this.isRefusal = isRefusal; // the call has had no effect, and will have none
  }
}

// Each tab has its own sessionStorage, which outlasts a reload.
let token = sessionStorage.getItem("token");
let others = {}; // by broker, a link with the same login
let othersVersion = { text: null, seenAt: 0 };

async function call(method, name, query, { patienceMs, keepalive = false }) {
  const signal = AbortSignal.timeout(patienceMs);
  let response, text;
  try {
    const headers = { Authorization: `Bearer ${token}` };
    const options = { method, headers, signal, keepalive, credentials: "omit" };
    response = await fetch(`/api/${name}?${queryString(query)}`, options);
    text = await response.text();
  } catch {
    throw new Failure("the broker that serves this page does not answer.", 0);
  }
  if (response.ok) return JSON.parse(text);
  if (response.status === 429) {
    // Other tabs share the connection, and have used up its calls. This one was not begun.
    await new Promise((resolve) => setTimeout(resolve, BUSY_PAUSE_MS));
    return call(method, name, query, { patienceMs, keepalive });
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  const answer = isJson ? JSON.parse(text) : { error: text || response.statusText };
  throw new Failure(answer.error, response.status, answer.is_refused ?? response.status < 500);
}

export const get = (name, query) => call("GET", name, query, { patienceMs: PATIENCE_MS });
export const post = (name, query) => call("POST", name, query, { patienceMs: ACTION_PATIENCE_MS });

export const hasToken = () => token !== null;

// Whatever is under way for the login finds it gone, and so can neither show it nor move with it.
export function forgetLogin() {
  token = null;
  others = {};
  sessionStorage.clear();
}

// What the tab remembers outlasts a reload, goes along to another broker, and ends with the login.
export function recall() {
  try {
    return { ...JSON.parse(sessionStorage.getItem("memory")) };
  } catch {
    return {}; // it came in a mangled link
  }
}

export function remember(changes) {
  if (hasToken()) sessionStorage.setItem("memory", JSON.stringify({ ...recall(), ...changes }));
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
  sessionStorage.setItem("memory", fields.get("memory"));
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

// A link ends when its broker stops. The version changes with that, so asking often costs little.
export async function learnOtherBrokers(own) {
  const isSettled = performance.now() - othersVersion.seenAt > LINKS_SETTLE_MS;
  const answer = await get("links", { version: isSettled ? othersVersion.text : null }).catch(() => null);
  if (!answer?.links || !hasToken()) return;
  if (answer.version !== othersVersion.text) othersVersion = { text: answer.version, seenAt: performance.now() };
  others = answer.links;
  delete others[own];
}

// This returns only if there is none to move to. The login goes along, and no copy stays behind.
export async function moveToAnotherBroker(own) {
  const link = await firstThatAnswers(Object.values(others));
  if (!link || !hasToken()) return;
  const memory = JSON.stringify({ ...recall(), movedFrom: own });
  await leaveFor(`${link}&${queryString({ page: location.hash.slice(2), memory })}`);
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
