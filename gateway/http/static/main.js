// Choosing the page, and keeping it up to date.
//
// A page has `title(query)` and `draw(cluster, query, data)`. It may have `load(query)` for its data, at most
// `everyMs`; `filter(query)` for the cluster's rows; and `controls(query)`, which are made once.

import { lookAtCluster } from "./cluster.js";
import { code, empty, h, href, panel, patch } from "./dom.js";
import { clock, compact, duration, sentence } from "./format.js";
import { group, groups } from "./groups.js";
import { message, search } from "./messages.js";
import { overview, recordTotals } from "./overview.js";
import { Failure, forgetLogin, get, hasToken, isLink, learnOtherBrokers, logOut, moveToAnotherBroker, takeLink } from "./session.js";
import { topic, topics } from "./topics.js";
import { deadLetters, timers, transactions } from "./waiting.js";

const PAGES = new Map(Object.entries({ "": overview, topics, topic, groups, group, timers, transactions, "dead-letters": deadLetters, search, message }));
const ALARMS = { transactions: "parked", "dead-letters": "dead_letters" };
const POLL_MS = 1000;
const LINKS_MS = 10000;
const STALE_MS = 5000;
const REFUSED = "The broker refused this login. A link ends when it expires, when its broker stops, when its user changes, or on logging out.";
const LOGGED_OUT = {
  everywhere: "The login has ended on every broker.",
  partly: "The login has ended, but a broker has not answered. The others will tell it when it does.",
  refused: REFUSED,
  nowhere: "This tab has forgotten the login, but no broker answered, so its link may still work. To end it, open the link and log out again.",
};

const part = (id) => document.getElementById(id);
let login = null;
let cluster = null;
let trouble = null;
let view = null;
let whyLoggedOut = null;
let linksDueAt = 0;
let isWanted = false;
let wake = () => {};

function route() {
  const [, name, query] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  const known = PAGES.has(name) ? name : "";
  return { name: known, page: PAGES.get(known), query: Object.fromEntries(new URLSearchParams(query)) };
}

function open() {
  const { name, page, query } = route();
  view = { name, page, query, content: h(".content", null, h("p.note", null, "Loading…")), dueAt: 0 };
  document.title = `${page.title(query)} · mqcluster`;
  const controls = h(".controls", null, page.controls?.(query));
  part("page").replaceChildren(h("header", null, h("h1", null, page.title(query)), controls), view.content);
  draw();
}

function showLoggedOut() {
  login = cluster = view = trouble = null;
  const hint = [whyLoggedOut ? `${whyLoggedOut} ` : "", "To log in, run ", code("mqcluster dashboard"), " and open the link that it prints."];
  document.title = "mqcluster";
  part("page").replaceChildren(panel(null, empty("You are not logged in", hint)));
  for (const id of ["nav", "who", "trouble"]) patch(part(id));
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
    const count = cluster?.totals[ALARMS[name]];
    const isCurrent = name === (view.page.under ?? view.name);
    return h("a", { href: href(name), "aria-current": isCurrent && "page" }, page.title({}), count > 0 && h("b", null, compact(count)));
  };
  patch(part("nav"), [...PAGES].filter(([, page]) => !page.under).map(entry));
  const age = cluster?.ageMs > STALE_MS && h("p", null, `Counted ${duration(cluster.ageMs)} ago`);
  patch(part("who"), h("p", null, "Served by ", h("span", null, login.broker)), age, h("p", null, login.user && `${login.user} · `, h("button", { onclick: leave }, "Log out")));
}

function drawTroubles() {
  const troubles = trouble ? [trouble] : [...new Set(cluster?.errors)].map((error) => `Figures are missing: ${error}`);
  patch(part("trouble"), troubles.map((text) => h("p", null, text)));
}

function draw() {
  drawTroubles();
  if (!view) return;
  drawFrame();
  if (view.failure) patch(view.content, panel(null, empty("This cannot be shown", sentence(view.failure.message))));
  else if (view.cluster) patch(view.content, view.page.draw(view.cluster, view.query, view.data));
}

async function load(shown, query) {
  if (Date.now() < shown.dueAt) return;
  try {
    [shown.data, shown.failure] = [await shown.page.load?.(query), null];
    shown.dueAt = isWanted ? 0 : Date.now() + (shown.page.everyMs ?? 0);
  } catch (failure) {
    if (!(failure.status > 0) || failure.status === 401) throw failure;
    shown.failure = failure;
  }
}

const roles = ({ groups }) => groups.flatMap((group) => group.members.map((member) => member.role)).join();

async function update() {
  if (!hasToken()) return showLoggedOut();
  login ??= await get("login");
  if (!view) open();
  const [shown, { query }] = [view, route()];
  if (Date.now() >= linksDueAt) {
    linksDueAt = Date.now() + LINKS_MS;
    learnOtherBrokers(login.broker).catch(() => (linksDueAt = 0));
  }
  const [look] = await Promise.all([lookAtCluster(shown.page.filter?.(query) ?? ""), load(shown, query)]);
  // A broker that has started again has new links.
  if (cluster && roles(cluster) !== roles(look)) linksDueAt = 0;
  [cluster, shown.cluster, shown.query, trouble] = [look, look, query, null];
  recordTotals(look);
}

async function recover(failure) {
  if (!(failure instanceof Failure)) reportError(failure);
  // A broker that has started again refuses the login, while the others still take it.
  if ([0, 401].includes(failure.status)) await moveToAnotherBroker();
  if (failure.status === 401 && hasToken()) {
    whyLoggedOut = REFUSED;
    forgetLogin();
  }
  if (!hasToken()) return showLoggedOut();
  trouble = sentence(failure.message) + (cluster ? ` What is shown is from ${clock(cluster.at)} UTC.` : "");
}

function refresh() {
  if (view) view.dueAt = 0;
  isWanted = true;
  wake();
}

addEventListener("refresh", refresh);
addEventListener("redraw", draw);
addEventListener("resize", draw);
addEventListener("hashchange", () => {
  if (isLink()) {
    // The page starts afresh, so that nothing of one user's is shown to the next.
    forgetLogin();
    location.reload();
  } else if (login) open();
  refresh();
});

if (takeLink()) await leave();
for (;;) {
  isWanted = false;
  try {
    await update();
    draw();
  } catch (failure) {
    await recover(failure);
    drawTroubles();
  }
  if (!isWanted) await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
}
