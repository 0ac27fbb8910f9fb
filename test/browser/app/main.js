import * as checks from './checks.js';

window.inPage = (name, ...values) => Object(checks)[name](...values);

window.inWorker = (name, ...values) =>
  new Promise((resolve, reject) => {
    const worker = new Worker(new URL('./worker.js', import.meta.url), { type: 'module' });
    worker.onmessage = ({ data }) => (data.error ? reject(new Error(data.error)) : resolve(data.value));
    worker.onerror = reject;
    worker.postMessage([name, values]);
  });
