import { once } from "node:events";
import { createServer, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";

export interface Reply {
  status: number;
  text: string;
  headers?: Record<string, string>;
}

export interface Listening {
  url: string;
  close(): void;
}

/** Serves `answer` on a free loopback port. What it throws is a 503, for the caller to try again. */
export async function listen(
  answer: (request: IncomingMessage) => Promise<Reply>,
): Promise<Listening> {
  const server = createServer((request, response) => {
    void answer(request)
      .catch((): Reply => ({ status: 503, text: "try again" }))
      .then(({ status, text, headers }) => {
        response.writeHead(status, { "content-type": "text/plain", ...headers }).end(text);
      });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    close: () => server.close().closeAllConnections(),
  };
}
