// Several jobs on the same charts.

import { getJob } from './api.js';
import { Curves, TONES } from './curves.js';
import { el, fill, table } from './dom.js';
import { JOB_HEADINGS, jobCells } from './overview.js';

export function compareView(wanted, refresh) {
  const ids = wanted.slice(0, TONES.length);
  const curves = new Curves(ids, refresh);
  const list = el('div.card.wide');
  return {
    nodes: [el('h1', {}, 'Comparison'), list, ...curves.nodes],
    async load() {
      const jobs = await Promise.all(ids.map(getJob));
      document.title = 'Comparison · Halfstep';
      fill(list, table(['Line', ...JOB_HEADINGS], jobs.map((job, index) =>
        [el(`span.toned.${TONES[index]}`, {}, '●'), ...jobCells(job)])));
      await curves.load(ids);
    },
    destroy: () => curves.destroy(),
  };
}
