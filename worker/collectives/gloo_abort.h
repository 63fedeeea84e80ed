#pragma once

#include <gloo/rendezvous/context.h>

#include <memory>

namespace halfstep {

// Ends the waits of a Gloo context from another thread. Gloo itself waits until its timeout for a
// peer that has frozen, and now and then for one that has died.
class GlooAbort {
 public:
  GlooAbort();

  // Makes every wait throw, now and later. Any thread may call.
  void Trigger();

 private:
  friend class AbortableContext;
  class Waits;
  class Buffer;
  class Transport;

  std::shared_ptr<Waits> waits_;
};

// A Gloo context whose waits a GlooAbort can end.
class AbortableContext final : public gloo::rendezvous::Context {
 public:
  using gloo::rendezvous::Context::Context;

  // Lets `abort` end this context's waits. Call once, after connecting.
  void AbortOn(const GlooAbort& abort);
};

}  // namespace halfstep
