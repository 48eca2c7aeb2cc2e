export const HELP = `Finds out what is stuck in an oncehop queue and why, and replays it.

Usage:
  oncehop status <queue>            waiting, retrying and parked counts, and consumers
  oncehop pause <queue>             stops new starts on every worker, also after a restart
  oncehop resume <queue>            ends a pause, or a RetryLater for the whole queue
  oncehop parked list <queue>       parked messages, grouped by reason and error
  oncehop parked show <queue> <id>  one parked message in full
  oncehop parked replay <queue>     moves parked messages back, with a full set of attempts
  oncehop parked discard <queue>    deletes parked messages, after asking
  oncehop explain <queue> <id>      whether an event is done, running, parked or held
  oncehop release <queue> <key>     lets an ordered key go on without a first event that is lost
  oncehop forget <queue> <id>       removes a done marker, so that the event can run again
  oncehop forget-vhost <queue>      lets workers of another virtual host take over its keys
  oncehop outbox list               outbox events that cannot be published, grouped by error
  oncehop outbox discard            deletes such events, after asking
  oncehop postgres-sql              prints the SQL that creates the Postgres store's tables

<queue> is the consumer's own queue, and <id> an event's id or its business key.

Choosing messages, for list, replay and discard. A message must match each filter given:
  --id <id>          an id or a business key; may be repeated
  --reason <reason>  as "parked list" shows it; not for the outbox
  --error <text>     part of the error, in any letter case
  --all              every parked message, or every failing outbox event. For release:
                     forget the order of all that the key holds

Options:
  --config <module>        a module that exports broker, store and consumers. Default: the
                           worker's settings (RABBITMQ_URL, REDIS_URL...), also from .env
  --json                   one line of JSON instead of text
  --limit <n>              list, show, explain, release: scan at most n (default 10000)
  --dry-run                replay, discard, release, both forgets: only say what would happen
  --rate <n>               replay: at most n messages a second
  --yes                    discard: do not ask
  --event <name>           explain, forget: <id> is a business key of this event
  --ignore-delivery-limit  read a parking queue whose delivery limit may delete what is read
  --schema <name>          postgres-sql: the tables' schema (default oncehop)

Exit codes: 0 done, 1 failed or only partly done, 2 wrong usage, 3 nothing found, 130 interrupted.

Examples:
  oncehop parked list billing
  oncehop parked replay billing --error "answered 503" --dry-run
  oncehop parked replay billing --reason exhausted --rate 50
  oncehop parked discard billing --reason invalid
  oncehop explain billing o-1042 --event order.placed
  oncehop --config oncehop.config.js status billing --json`;
