// The list of jobs and of workers.

import { getOverview } from './api.js';
import { TONES } from './curves.js';
import { bar, card, el, fill, nothing, stateBadge, table, tile } from './dom.js';
import { number, time, whole } from './format.js';

export const jobLink = (job) =>
  el('a', { href: `#/jobs/${encodeURIComponent(job.id)}`, 'data-focus': `open ${job.id}` }, job.name || job.id);

export const JOB_HEADINGS = ['Job', 'Id', 'Owner', 'State', 'Priority', 'Step', 'Loss', 'Validation', 'Workers', 'Submitted'];

export function jobCells(job) {
  const { step = 0, loss, validation } = job.progress;
  return [
    jobLink(job), job.id, job.owner,
    [stateBadge(job.state), job.state === 'queued' && el('div.faint', {}, job.reason)],
    whole(job.priority),
    [`${whole(step)} of ${job.total_steps ? whole(job.total_steps) : '?'}`, bar([step / job.total_steps, 'accent'])],
    number(loss), number(validation?.loss), whole(job.workers), el('time', {}, time(job.submit_time)),
  ];
}

function workerCells(worker, jobs) {
  const job = jobs.find((one) => one.id === worker.job_id);
  const doing = worker.cordoned ? 'cordoned' : worker.draining ? 'leaving' : worker.job_id ? 'busy' : 'free';
  const tone = { cordoned: 'bad', leaving: 'warn', busy: 'accent', free: 'grey' }[doing];
  const link = job && jobLink(job);
  if (link) link.dataset.focus = `job of ${worker.name}`;
  return [worker.name, el(`span.badge.${tone}`, {}, doing), link ?? worker.job_id, worker.node ?? '',
    `${worker.device_kind}: ${worker.device}`, worker.engine || 'script'];
}

export function overviewView() {
  let overview = null;
  const chosen = new Set();
  const [tiles, jobs, workers] = [el('div.tiles'), el('div.wide'), el('div.wide')];
  const search = el('input', { type: 'search', placeholder: 'Name, owner or state', 'aria-label': 'Filter the jobs', input: () => showJobs() });
  const compare = el('button', {
    click: () => { location.hash = `#/compare/${[...chosen].map(encodeURIComponent).join(',')}`; },
  }, 'Compare');
  const workersCard = card('Workers', workers);

  function choice(job) {
    return el('input', {
      type: 'checkbox', checked: chosen.has(job.id), 'data-focus': `choose ${job.id}`,
      disabled: !chosen.has(job.id) && chosen.size === TONES.length,
      'aria-label': `Compare ${job.name} (${job.id})`,
      change: () => { if (!chosen.delete(job.id)) chosen.add(job.id); showJobs(); },
    });
  }

  function showJobs() {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = overview.jobs.filter((job) =>
      words.every((word) => [job.id, job.name, job.owner, job.state].join(' ').toLowerCase().includes(word)));
    const hidden = overview.job_count - overview.jobs.length;
    compare.disabled = chosen.size < 2;
    fill(jobs,
      found.length > 0 ? table(['Compare', ...JOB_HEADINGS], found.map((job) => [choice(job), ...jobCells(job)]))
        : nothing(overview.jobs.length > 0 ? 'No job matches.' : 'No jobs yet. `halfstep submit` queues one.'),
      hidden > 0 && nothing(`${whole(hidden)} older jobs are not shown. \`halfstep list\` has them all.`));
  }

  return {
    nodes: [el('h1', {}, 'Overview'), tiles,
      el('section.card', {}, el('div.row', {}, el('h2', {}, 'Jobs'), el('span.gap'), search, compare), jobs), workersCard],
    async load() {
      overview = await getOverview();
      document.title = 'Halfstep';
      const count = (...states) => whole(overview.jobs.filter((job) => states.includes(job.state)).length);
      tiles.hidden = workersCard.hidden = !overview.is_cluster;
      fill(tiles, tile('Running', count('running', 'starting', 'pausing', 'cancelling')), tile('Queued', count('queued')),
        tile('Paused', count('paused')), tile('Busy workers', `${whole(overview.busy_count)} of ${whole(overview.worker_count)}`));
      showJobs();
      const hidden = overview.worker_count - overview.workers.length;
      fill(workers, overview.workers.length === 0 ? nothing('No worker is connected.')
        : table(['Worker', 'State', 'Job', 'Node', 'Device', 'Engine'], overview.workers.map((worker) => workerCells(worker, overview.jobs))),
      hidden > 0 && nothing(`${whole(hidden)} more are not shown. \`halfstep workers\` has them all.`));
    },
  };
}
