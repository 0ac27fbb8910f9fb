/** A TCP relay on loopback to a test's own server, with faults that the test turns on and off. */
import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';

export async function startRelay(port: number) {
  const state = { delayMs: 0, isStalled: false, connections: 0, onData: (_bytes: number) => {} };
  const sockets = new Set<Socket>();
  function carry(from: Socket, to: Socket) {
    let delivered = Promise.resolve();
    sockets.add(from.setNoDelay());
    from.on('data', (data) => {
      state.onData(data.length);
      if (state.isStalled) return;
      const due = state.delayMs > 0 && new Promise((resolve) => setTimeout(resolve, state.delayMs));
      delivered = Promise.all([delivered, due]).then(() => void to.write(data));
    });
    from.on('error', () => {});
    from.on('close', () => {
      sockets.delete(from);
      void delivered.then(() => to.destroy());
    });
  }
  const server = createServer((near) => {
    state.connections++;
    const far = connect(port, '127.0.0.1');
    carry(near, far);
    carry(far, near);
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const cut = () => {
    for (const socket of sockets) socket.destroy();
  };
  const close = () => {
    server.close();
    cut();
  };
  return Object.assign(state, { url: `nats://127.0.0.1:${server.address().port}`, cut, close });
}
