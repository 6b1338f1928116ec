// Numbers, sizes, times and users' text as people read them.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const number = (value) => (value == null ? null : whole.format(value));
export const compact = (value) => brief.format(value);
export const rate = (value) => (value > 0 && value < 10 ? value.toFixed(1) : number(value));
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
// A time is an ISO 8601 string, or milliseconds since 1970.
export const clock = (moment) => new Date(moment).toISOString().slice(11, 19);
export const time = (moment) => (moment == null ? null : `${new Date(moment).toISOString().slice(0, 10)} ${clock(moment)} UTC`);
export const sum = (rows, of) => rows.reduce((total, row) => total + of(row), 0);
// Fields that are null or undefined are left out.
export const queryString = (query) => String(new URLSearchParams(Object.entries(query ?? {}).filter(([, value]) => value != null)));

// What the command line escapes (control characters but tab and newline, line separators and bidirectional
// overrides), and the characters that a browser draws as nothing.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\xad\u061c\u200b\u200e\u200f\u2060\ufeff]/g;

export function printable(text) {
  return text.replace(UNSAFE, (character) => {
    const digits = character.charCodeAt(0).toString(16);
    if (character === "\r") return "\\r";
    return digits.length > 2 ? `\\u${digits.padStart(4, "0")}` : `\\x${digits.padStart(2, "0")}`;
  });
}

// The line that says what went wrong. In a Python traceback that is the last one, inside an exception group's frame.
export function gist(error) {
  const lines = error.trim().split(/\r?\n/);
  if (!error.includes("Traceback (most recent call last)")) return lines[0];
  return lines.map((line) => line.replace(/^\s*(\||\+-+$)/, "").trim()).findLast(Boolean);
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : counted(bytes, "byte");
}

// In its two largest units, such as 1h30m.
export function duration(ms) {
  if (ms == null) return null;
  if (ms < 1000) return `${Math.round(ms)}ms`;
  const s = Math.floor(ms / 1000);
  const parts = [[Math.floor(s / 86400), "d"], [Math.floor(s / 3600) % 24, "h"], [Math.floor(s / 60) % 60, "m"], [s % 60, "s"]];
  const first = parts.findIndex(([count]) => count);
  return parts.slice(first, first + 2).map(([count, unit]) => (count ? count + unit : "")).join("");
}
