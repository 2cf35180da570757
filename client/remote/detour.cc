#include "client/remote/detour.h"

#include <algorithm>

namespace farblk {

Detour::Detour(EventLoop& loop, FirstQueue& first)
    : first_(first),
      buffers_(first.loop(), &first.detour_arena(),
               [this](Io& io) { on_buffer(static_cast<Trip&>(io)); }),
      there_(first.loop(), [this](Trip& trip) { on_arrival(trip); }),
      back_(loop, [this](Trip& trip) { on_return(trip); }) {}

void Detour::submit(Io& io, TimePoint deadline) {
  Trip& trip = trips_.take();
  trip.stand_in_for<Trip>(io, *this);
  trip.data = nullptr;
  trip.sink = nullptr;
  trip.deadline = deadline;
  there_.send(trip);
}

void Detour::on_arrival(Trip& trip) {
  moves_data(trip.kind) ? buffers_.request(trip) : first_.submit(trip, trip.deadline);
}

void Detour::on_buffer(Trip& trip) {
  if (trip.kind == IoKind::write) std::copy_n(trip.original->data, trip.length, trip.data);
  first_.submit(trip, trip.deadline);
}

void Detour::on_done(Trip& trip) {
  if (trip.kind == IoKind::read && trip.error == 0)
    std::copy_n(trip.data, trip.length, trip.original->data);
  buffers_.release(trip);
  back_.send(trip);
}

void Detour::on_return(Trip& trip) {
  Io& io = *trip.original;
  trips_.give_back(trip);
  // The sink may have had a part before the request was diverted, and then expects all of it.
  if (io.kind == IoKind::read && trip.error == 0 && io.sink != nullptr)
    io.sink->take(0, {io.data, io.length});
  io.finish(trip.error);
}

}  // namespace farblk
