// Wrong workers, made by wrapping the ports of a right one. The checks must catch each of them.

const onDelivery = (broker, intercept) => ({
  ...broker,
  consume: (queue, prefetch, receive) =>
    broker.consume(queue, prefetch, (delivery) => {
      intercept(delivery);
      receive(delivery);
    }),
});

/** A store that gives the answer `to` where the right one is `from`. */
const misreading = (store, from, to) => ({
  ...store,
  async claim(ticket) {
    const claim = await store.claim(ticket);
    return claim.state === from ? { state: to } : claim;
  },
});

const hoard: string[] = [];

export const FLAWS = {
  "acks before the handler": ({ broker }) => ({ broker: onDelivery(broker, (d) => d.ack()) }),
  "acks a busy event": ({ store }) => ({ store: misreading(store, "busy", "done") }),
  "runs a busy event": ({ store }) => ({ store: misreading(store, "busy", "claimed") }),
  "runs a done event": ({ store }) => ({ store: misreading(store, "done", "claimed") }),
  "parks on the first failure": ({ broker }) => ({
    broker: onDelivery(broker, (delivery) => (delivery.copyTo = async () => delivery.reject())),
  }),
  "keeps no order": () => ({ consumer: { orderBy: undefined, singleActiveConsumer: true } }),
  "leaks a timer with each subscription": ({ broker }) => ({
    broker: {
      ...broker,
      consume(...args) {
        setInterval(() => {}, 60_000);
        return broker.consume(...args);
      },
    },
  }),
  "remembers every id": ({ broker }) => ({
    broker: onDelivery(broker, ({ messageId }) => hoard.push(messageId)),
  }),
};
