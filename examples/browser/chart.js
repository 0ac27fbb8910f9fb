import uPlot from 'uplot';
import 'uplot/dist/uPlot.min.css';

const COLOURS = ['#1f6feb', '#d9480f', '#2b8a3e'];
const LOGARITHMIC = 3;

export const formatMs = (ms) =>
  ms < 1 ? `${Number((ms * 1000).toPrecision(2))} µs` : `${Number(ms.toPrecision(3))} ms`;

/** A dashed line halfway between each two sizes that go to different devices. */
function drawFlips(chart, flips) {
  const { ctx, bbox } = chart;
  ctx.save();
  ctx.setLineDash([6, 6]);
  ctx.strokeStyle = ctx.fillStyle = '#1c2430';
  ctx.textAlign = 'center';
  for (const { below, above } of flips) {
    const x = chart.valToPos(Math.sqrt(below.size * above.size), 'x', true);
    ctx.strokeRect(x, bbox.top, 0, bbox.height);
    ctx.fillText(`${below.choice.device}  |  ${above.choice.device}`, x, bbox.top - 10);
  }
  ctx.restore();
}

/** Returns a function that redraws the chart from rows of `{ size, times }` and the flips among them. */
export function createChart(element, names) {
  let shownFlips = [];
  const line = (label, at) => ({ label, stroke: COLOURS[at], width: 2, value: (_, ms) => (ms ? formatMs(ms) : '–') });
  const options = {
    width: element.clientWidth,
    height: 380,
    padding: [28, 24, 0, 0],
    scales: { x: { time: false, distr: LOGARITHMIC, log: 2 }, y: { distr: LOGARITHMIC } },
    axes: [{ label: 'matrix side' }, { size: 70, values: (_, ticks) => ticks.map((ms) => (ms ? formatMs(ms) : '')) }],
    series: [{ label: 'side' }, ...names.map(line)],
    hooks: { draw: [(chart) => drawFlips(chart, shownFlips)] },
  };
  const chart = new uPlot(options, [], element);
  return (rows, flips) => {
    shownFlips = flips;
    chart.setData([rows.map(({ size }) => size), ...names.map((_, at) => rows.map(({ times }) => times[at]))]);
  };
}
