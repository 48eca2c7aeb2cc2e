export { tracingMiddleware } from "./middleware.ts";
export { traced } from "./traced.ts";
