// The page of one job.

import { getJob, order } from './api.js';
import { Curves } from './curves.js';
import { card, el, fill, scroller, stateBadge } from './dom.js';
import * as panels from './panels.js';

// The states in which each command makes sense.
const COMMANDS = [
  ['pause', 'Pause', ['queued', 'starting', 'running']],
  ['resume', 'Resume', ['paused', 'cancelled', 'failed']],
  ['checkpoint', 'Checkpoint', ['running']],
  ['cancel', 'Cancel', ['queued', 'starting', 'running', 'pausing', 'paused']],
];
const PANELS = [
  ['What went wrong, and why', panels.report], ['Events, latest first', panels.events],
  ['Headroom and underflow by layer', panels.layers], ['Goodput', panels.goodput],
  ['Samples', panels.samples], ['The resolved job', panels.spec],
];

export function jobView(id, refresh) {
  const curves = new Curves([id], refresh);
  const [heading, notices, tiles] = [el('div.row'), el('div'), el('div.tiles')];
  const outcome = el('span.faint', { role: 'status' });
  const boxes = PANELS.map(([title]) => scroller(title));

  async function give(command, label) {
    try {
      await order(id, command);
      outcome.textContent = `${label}: accepted`;
    } catch (error) {
      outcome.textContent = `${label}: ${error.message}`;
    }
    refresh();
  }

  const question = el('dialog.card', { 'aria-label': 'Cancel the job?' },
    el('h2', {}, 'Cancel the job?'), el('p', {}, 'It writes a checkpoint and ends. It can be resumed later.'),
    el('div.row', {}, el('span.gap'), el('button', { click: () => question.close() }, 'Keep it'),
      el('button.primary', { click: () => { question.close(); give('cancel', 'Cancel'); } }, 'Cancel the job')));
  const buttons = COMMANDS.map(([command, label]) => el('button', {
    hidden: true, click: () => (command === 'cancel' ? question.showModal() : give(command, label)),
  }, label));

  function show(job) {
    document.title = `${job.name || job.id} · Halfstep`;
    fill(heading, el('h1', {}, job.name || job.id), stateBadge(job.state),
      el('span.faint', {}, [job.id, job.owner, job.priority && `priority ${job.priority}`].filter(Boolean).join(' · ')));
    COMMANDS.forEach(([, , states], index) =>
      Object.assign(buttons[index], { hidden: !job.may_change, disabled: !states.includes(job.state) }));
    const lines = [[job.reason, job.state === 'failed' ? 'bad' : 'grey'], [job.history_error, 'warn'],
      [job.archive?.is_failing && `Archive: ${job.archive.text}`, 'bad']].filter(([text]) => text);
    notices.hidden = lines.length === 0;
    fill(notices, lines.map(([text, tone]) => el(`p.notice.${tone}`, {}, text)));
    fill(tiles, panels.figures(job));
    PANELS.forEach(([, contents], index) => fill(boxes[index], contents(job)));
  }

  return {
    nodes: [el('div.row', {}, el('a', { href: '#/' }, 'Overview'), el('span.faint', {}, '/'), heading, el('span.gap'), outcome, buttons),
      notices, tiles, ...curves.nodes, el('div.pair', {}, PANELS.map(([title], index) => card(title, boxes[index]))), question],
    load: () => Promise.all([getJob(id).then(show), curves.load()]),
    destroy: () => curves.destroy(),
  };
}
