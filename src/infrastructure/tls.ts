import { createSecureContext } from "node:tls";
import * as v from "valibot";
import { describeError } from "../application/error-text.ts";
import * as option from "../application/options.ts";

/** Certificates for an `amqps://` or `rediss://` URL, as PEM. The server's is always checked. */
export interface TlsOptions {
  /** The authority that signed the server's certificate. Default: the runtime's public ones. */
  ca?: string | Uint8Array;
  /** A client certificate. Default: none. */
  cert?: string | Uint8Array;
  /** The client certificate's private key. Default: none. */
  key?: string | Uint8Array;
  /** Opens an encrypted `key`. Default: none. */
  passphrase?: string;
}

export type Certificates = { [Name in keyof TlsOptions]: string };

const pem = v.optional(
  v.pipe(
    v.union([v.string(), v.instance(Uint8Array)], "must be PEM, as text or bytes"),
    v.transform((value) => (typeof value === "string" ? value : new TextDecoder().decode(value))),
    v.includes("-----BEGIN ", "must be the contents of a PEM file, not its path"),
  ),
);

export const tlsOption: v.GenericSchema<unknown, Certificates | undefined> = v.optional(
  v.pipe(
    option.optionsOf({
      ca: pem,
      cert: pem,
      key: pem,
      passphrase: v.optional(v.string("must be text")),
    }),
    v.check(({ cert, key }) => !cert === !key, "needs cert and key together"),
    v.rawCheck(({ dataset, addIssue }) => {
      try {
        if (!dataset.issues) createSecureContext(dataset.value);
      } catch (error) {
        addIssue({ message: `cannot be loaded: ${describeError(error).message}` });
      }
    }),
  ),
);

/** Whether a handshake failed over a certificate or a protocol, which no retry will change. */
export function isTlsRefusal(error: unknown): boolean {
  const { code = "", message = "" } = error as { code?: string; message?: string };
  return /CERT|ERR_SSL|ERR_TLS|UNABLE_TO_VERIFY|SSL routines|fatal alert/i.test(code + message);
}
