// The parts of a job's page that are not charts. Each function returns the contents of one.

import { bar, el, nothing, table, tile } from './dom.js';
import { compact, duration, number, percent, time, whole } from './format.js';

const USES = [
  ['training', 'training', 'accent'], ['validation', 'validation', 'teal'], ['checkpoint', 'checkpoints', 'good'],
  ['recovery', 'recovery', 'bad'], ['retry', 'retries', 'warn'], ['straggler', 'stragglers', 'pink'],
  ['queue', 'the queue', 'grey'], ['start', 'starting', 'odd'],
];
// FP16's normal numbers span this many powers of two.
const RANGE_BITS = 30;

const secondsOf = (job, use) => job.progress.goodput?.[`${use}_seconds`] ?? 0;
const totalSeconds = (job) => USES.reduce((sum, [use]) => sum + secondsOf(job, use), 0);

export function figures(job) {
  const { progress } = job;
  const isRunning = job.state === 'running';
  return [
    tile('Step', whole(progress.step ?? 0), job.total_steps > 0 && `of ${whole(job.total_steps)}`),
    tile('Loss', number(progress.loss), progress.parameters > 0 && `${compact(progress.parameters)} parameters`),
    tile('Validation loss', number(progress.validation?.loss), progress.validation && `at step ${whole(progress.validation.step ?? 0)}`),
    tile('Workers', whole(job.workers), job.engine && `${job.engine} engine`),
    tile(isRunning ? 'Time left' : 'Time', duration(isRunning ? progress.seconds_left : totalSeconds(job)), job.activity),
    tile('Checkpoint', whole(job.checkpoints.at(-1)), job.archive && `archive: ${job.archive.is_failing ? 'failing' : job.archive.text}`),
  ];
}

export function goodput(job) {
  const total = totalSeconds(job);
  if (total === 0) return nothing('Nothing yet.');
  const used = USES.filter(([use]) => secondsOf(job, use) > 0);
  const shares = bar(...used.map(([use, , tone]) => [secondsOf(job, use) / total, tone]));
  shares.classList.add('thick');
  return [shares, table(['Time in', 'Share', 'Time'], used.map(([use, label, tone]) => [
    [el(`span.toned.${tone}`, {}, '● '), label], percent(secondsOf(job, use) / total), duration(secondsOf(job, use))]))];
}

export function layers({ statistics }) {
  if (!statistics?.segments?.length) return nothing('The job has measured no layers.');
  const headroom = (bits) => (Number.isFinite(bits)
    ? [`${bits.toFixed(1)} bits`, bar([bits / RANGE_BITS, bits < 1 ? 'bad' : bits < 3 ? 'warn' : 'good'])] : '–');
  return table([`At step ${whole(statistics.step)}`, 'Activation headroom', 'Gradient headroom', 'Underflow'],
    statistics.segments.map((one) => [one.name, headroom(one.activation_headroom), headroom(one.gradient_headroom),
      [percent(one.underflow), bar([one.underflow, 'warn'])]]));
}

export function samples({ sample }) {
  if (!sample) return nothing('The job has generated no text.');
  return table([`At step ${whole(sample.step)}`], (sample.answers ?? []).map((answer) =>
    [el('pre', {}, el('span.faint', {}, answer.prompt), answer.text)]));
}

export function events(job) {
  if (job.events.length === 0) return nothing('Nothing yet.');
  const isFault = (kind) => ['warning', 'divergence', 'spike', 'miscalculation', 'lost_shard', 'frozen_worker'].includes(kind);
  return table(['Time', 'Event'], job.events.map((event) =>
    [el('time.faint', {}, time(event.time)), el(isFault(event.kind) ? 'span.toned.bad' : 'span', {}, event.text)]));
}

export const report = (job) => el('pre', {}, job.report);
export const spec = (job) => el('pre', {}, job.spec);
