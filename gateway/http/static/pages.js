// The pages, and which one the address names.
//
// A page has `title(query)` and `draw(cluster, query, data)`. It may have:
//   `load(query)`, for its data, and `everyMs`, the pause between two loads
//   `controls(query)`, which are made once
//   `under`, the page in the menu that it belongs to, and `needs`, the field of the query without which that one is shown
//   `alarm(cluster)`, a count for the menu

import { deadLetters, lettersOfGroup } from "./dead-letters.js";
import { group, groups } from "./groups.js";
import { held } from "./held.js";
import { message, search } from "./messages.js";
import { overview } from "./overview.js";
import { quotas } from "./quotas.js";
import { levels, recurring, timers } from "./timers.js";
import { newest, topic, topics } from "./topics.js";
import { transactions } from "./transactions.js";

const PAGES = new Map([
  ["", overview],
  ["topics", topics],
  ["topic", topic],
  ["newest", newest],
  ["groups", groups],
  ["group", group],
  ["held", held],
  ["timers", timers],
  ["recurring", recurring],
  ["levels", levels],
  ["transactions", transactions],
  ["dead-letters", deadLetters],
  ["letters", lettersOfGroup],
  ["quotas", quotas],
  ["search", search],
  ["message", message],
]);

export const MENU = [...PAGES].filter(([, page]) => !page.under);

export function route() {
  const [, asked, fields] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  const query = Object.fromEntries(new URLSearchParams(fields));
  const page = PAGES.get(asked);
  if (page && (!page.needs || query[page.needs])) return { name: asked, page, query };
  const name = page?.under ?? "";
  return { name, page: PAGES.get(name), query: {} };
}
