import * as checks from './checks.js';

self.onmessage = ({ data: [name, values] }) =>
  Object(checks)
    [name](...values)
    .then(
      (value) => self.postMessage({ value }),
      (error) => self.postMessage({ error: error.stack }),
    );
