// Numbers, sizes and times as people read them.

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
