/** The far end of bare NATS: answers each request with as many bytes as its subject's last word says. */
import { connect } from '@nats-io/transport-node';

const connection = await connect({ servers: process.argv[2] });
const filler = new Uint8Array(2 ** 20);
connection.subscribe('bare.*', {
  callback: (_, message) => void message.respond(filler.subarray(0, Number(message.subject.slice('bare.'.length)))),
});
await connection.flush();
console.log('listening');
