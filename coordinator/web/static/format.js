// Numbers and times as people read them. What is missing or not finite is a dash.

const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : '–');

export const whole = orDash((value) => Math.round(value).toLocaleString('en'));

export const number = orDash((value) => {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(2).replace(/\.?0+e/, 'e');
  return size >= 1000 ? whole(value) : String(Number(value.toPrecision(4)));
});

const COMPACT = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 4 });
export const compact = orDash((value) => (Math.abs(value) < 1e4 ? number(value) : COMPACT.format(value)));

export const percent = orDash((share) => (share > 0 && share < 1e-4 ? '<0.01%' : `${Number((100 * share).toFixed(share < 0.01 ? 2 : 1))}%`));

export const duration = orDash((exact) => {
  const seconds = Math.round(exact);
  if (seconds < 60) return `${Number(exact.toFixed(1))}s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes}m ${seconds % 60}s` : `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
});

export const time = orDash((seconds) => new Date(1000 * seconds).toLocaleString(undefined, {
  month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit', second: '2-digit', hourCycle: 'h23',
}));
