// The six charts of one job or of several, which zoom together.

import { getCurves } from './api.js';
import { Chart, MARKS } from './chart.js';
import { el } from './dom.js';

export const TONES = ['accent', 'warn', 'good', 'pink', 'teal', 'odd', 'bad', 'grey'];
const FIGURES = [
  ['loss', 'Loss'], ['validation', 'Validation loss'], ['loss_scale', 'Loss scale', true],
  ['grad_norm', 'Gradient norm', true], ['lr', 'Learning rate'], ['throughput', 'Tokens or samples a second'],
];

export class Curves {
  #ids;
  #labels = [];
  #steps = null;
  #answers = [];
  #charts = FIGURES.map(([, title, isLogarithmic]) => new Chart(title, (steps) => this.#zoom(steps), isLogarithmic));
  #showAll = el('button', { hidden: true, click: () => this.#zoom(null) }, 'Show all steps');
  #refresh;
  #isGone = false;

  // `refresh` asks the page to call `load` soon.
  constructor(ids, refresh) {
    [this.#ids, this.#refresh] = [ids, refresh];
    const nodes = this.#charts.map((chart) => chart.node);
    const key = Object.values(MARKS).map(({ label, glyph, tone }) =>
      el('span', {}, el(`span.toned.${tone}`, { 'aria-hidden': 'true' }, glyph), ` ${label}`));
    this.nodes = [
      el('div.row.faint', {}, ids.length === 1 && key, el('span.gap'), this.#showAll, 'Drag across a chart to zoom'),
      el('div.pair', {}, nodes.slice(0, 2)),
      el('div.trio', {}, nodes.slice(2)),
    ];
  }

  // Fetches and draws the curves. With several jobs, `labels` name them.
  async load(labels = []) {
    const steps = this.#steps;
    const answers = await Promise.all(this.#ids.map((id) => getCurves(id, steps)));
    if (this.#isGone || steps !== this.#steps) return;
    [this.#answers, this.#labels] = [answers, labels];
    const all = answers.flatMap((answer) => answer.points);
    const marked = this.#ids.length === 1 ? all.filter((point) => point.marks) : [];
    const range = steps ?? [0, Math.max(1, ...all.map((point) => point.step))];
    FIGURES.forEach(([key], index) => this.#charts[index].show(this.#linesOf(key), marked, range));
  }

  destroy() {
    this.#isGone = true;
    for (const chart of this.#charts) chart.destroy();
  }

  #linesOf(key) {
    return this.#answers.map(({ points }, index) =>
      ({ label: this.#labels[index] ?? '', tone: TONES[index], points, key }));
  }

  #zoom(steps) {
    this.#steps = steps;
    this.#showAll.hidden = steps === null;
    this.#refresh();
  }
}
