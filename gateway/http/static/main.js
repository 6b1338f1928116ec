// Showing the page that the address names, and keeping it up to date.

import { lookAtCluster } from "./cluster.js";
import { closeDialog } from "./dialog.js";
import { code, empty, h, href, panel, patch } from "./dom.js";
import { clock, compact, duration, sentence } from "./format.js";
import { forgetRows } from "./lists.js";
import { announceNewLeaders, drawNotices } from "./notices.js";
import { recordTotals } from "./overview.js";
import { MENU, route } from "./pages.js";
import { Poller } from "./poller.js";
import { Failure, forgetLogin, get, hasToken, isLink, learnOtherBrokers, logOut, moveToAnotherBroker, takeLink } from "./session.js";

const POLL_MS = 1000;
const LINKS_MS = 400;
const TICK_MS = 250;
const OLD_COUNT_MS = 5000;
const REFUSED = "The broker refused this login. A link ends when it expires, when its broker stops, when its user changes, or on logging out.";
const LOGGED_OUT = {
  everywhere: "The login has ended on every broker.",
  partly: "The login has ended, but a broker has not answered. The others will tell it when it does.",
  refused: REFUSED,
  nowhere: "This tab has forgotten the login, but no broker answered, so its link may still work. To end it, open the link and log out again.",
};

const part = (id) => document.getElementById(id);
let login = null;
let cluster = null; // the last look at it
let lookFailure = null;
let view = null; // the page that is open, and what has been loaded for it
let whyLoggedOut = null;

// The cluster and the page are asked for apart, so that a slow search never holds up the news of a failure.
const looks = new Poller(() => look().catch(recover), () => POLL_MS);
const links = new Poller(() => login && learnOtherBrokers(login.broker), () => LINKS_MS);

function close() {
  closeDialog();
  view?.loads.stop();
  view = null;
}

// Each view does its own loading, so that it never waits for an answer to the one before it.
function open() {
  close();
  const { name, page, query } = route();
  const loads = new Poller(load, () => (view?.failure ? POLL_MS : (page.everyMs ?? POLL_MS)));
  view = { name, page, loads, content: h(".content", null, h("p.note", null, "Loading…")) };
  document.title = `${page.title(query)} · mqcluster`;
  const controls = h(".controls", null, page.controls?.(query));
  part("page").replaceChildren(h("header", null, h("h1", null, page.title(query)), controls), view.content);
  draw();
  loads.run();
}

function showLoggedOut() {
  close();
  login = cluster = lookFailure = null;
  const hint = [whyLoggedOut ? `${whyLoggedOut} ` : "", "To log in, run ", code("mqcluster dashboard"), " and open the link that it prints."];
  document.title = "mqcluster";
  part("page").replaceChildren(panel(null, empty("You are not logged in", hint)));
  for (const id of ["nav", "who", "trouble", "notices"]) patch(part(id));
}

async function leave() {
  const outcome = logOut();
  whyLoggedOut = "Logging out…";
  showLoggedOut();
  whyLoggedOut = LOGGED_OUT[await outcome];
  showLoggedOut();
}

function drawFrame() {
  const entry = ([name, page]) => {
    const count = cluster && page.alarm?.(cluster);
    const isCurrent = name === (view.page.under ?? view.name);
    return h("a", { href: href(name), "aria-current": isCurrent && "page" }, page.title({}), count > 0 && h("b", null, compact(count)));
  };
  patch(part("nav"), MENU.map(entry));
  const ageMs = cluster?.totals.age_ms;
  patch(part("who"), [
    h("p", null, "Served by ", h("span", null, login.broker)),
    ageMs > OLD_COUNT_MS && h("p", null, `Counted ${duration(ageMs)} ago`),
    h("p", { "data-key": "user" }, login.user && `${login.user} · `, h("button", { onclick: leave }, "Log out")),
  ]);
}

// Returns why what is shown may no longer be so, and since when, if there is a reason.
function doubt() {
  const since = (at) => (at ? ` What is shown is from ${clock(at)} UTC.` : "");
  if (lookFailure) return sentence(lookFailure.message) + since(cluster?.at);
  if (looks.isLate && cluster) return `The broker is slow to answer.${since(cluster.at)}`;
  if (view?.loads.isLate && view.loadedAt) return `The broker is slow to answer.${since(view.loadedAt)}`;
  return null;
}

function drawNews() {
  const whyStale = doubt();
  part("page").classList.toggle("stale", whyStale !== null);
  const troubles = [whyStale, ...(cluster?.troubles ?? [])].filter(Boolean);
  patch(part("trouble"), troubles.map((text) => h("p.bad", null, text)));
  if (login) drawNotices(part("notices"));
}

function draw() {
  drawNews();
  if (!view) return;
  drawFrame();
  if (view.failure) {
    const caveat = view.failure.status === 404 && cluster?.isPartial && "It may be in a broker group that does not answer. ";
    patch(view.content, panel(null, empty("This cannot be shown", caveat, sentence(view.failure.message))));
  } else if (cluster && view.query) {
    const isPartial = cluster.isPartial || view.data?.is_partial;
    patch(view.content, view.page.draw({ ...cluster, isPartial }, view.query, view.data));
  }
}

async function look() {
  if (!hasToken()) return showLoggedOut();
  login ??= await get("login");
  if (!view) open();
  const seen = await lookAtCluster();
  if (!hasToken()) return;
  cluster = seen;
  lookFailure = null;
  recordTotals(cluster);
  announceNewLeaders(cluster);
  draw();
}

async function recover(failure) {
  if (!(failure instanceof Failure)) reportError(failure);
  if (failure.status !== 401) lookFailure = failure;
  // A broker that has started again refuses the login, while the others still take it.
  if ([0, 401].includes(failure.status)) await moveToAnotherBroker(login?.broker);
  if (failure.status === 401 && hasToken()) {
    whyLoggedOut = REFUSED;
    forgetLogin();
  }
  if (!hasToken()) showLoggedOut();
}

async function load() {
  const loading = view;
  const { query } = route();
  try {
    loading.data = await loading.page.load?.(query);
    if (loading !== view) return;
    if (JSON.stringify(query) !== JSON.stringify(loading.query)) forgetRows();
    Object.assign(loading, { query, failure: null, loadedAt: cluster?.at });
  } catch (failure) {
    if (!(failure instanceof Failure)) throw failure;
    // `look` meets the same loss of the broker or the login, and deals with it.
    if (failure.status === 401 || (failure.status === 0 && lookFailure)) return;
    loading.failure = failure;
  }
  draw();
}

addEventListener("refresh", () => {
  looks.wake();
  view?.loads.wake();
});
addEventListener("redraw", draw);
addEventListener("resize", draw);
addEventListener("hashchange", () => {
  if (isLink()) {
    // The page starts afresh, so that nothing of one user's is shown to the next.
    forgetLogin();
    location.reload();
  } else if (login) open();
});

if (takeLink()) await leave();
looks.run();
links.run();
setInterval(drawNews, TICK_MS);
