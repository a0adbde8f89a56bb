// A control loop at 50 Hz. It prints the time, the state and the force as CSV.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

#include "cart_pole.h"

using Clock = std::chrono::steady_clock;
using State = std::array<float, CART_POLE_CONTROL_STATE_COUNT>;

// The exported code keeps nothing between calls, so the plan and the scratch memory live here.
class Controller {
public:
    // Allocates nothing and never blocks. False if the JAX function raised an error.
    bool update(const State &state, float target, float &force)
    {
        decltype(plan_) next;
        const int code =
            cart_pole_control(state.data(), &target, plan_.data(), &force, next.data(), scratch_);
        if (code == CART_POLE_OK) plan_ = next;
        return code == CART_POLE_OK;
    }

private:
    std::array<float, CART_POLE_CONTROL_PLAN_COUNT> plan_{};
    alignas(64) unsigned char scratch_[CART_POLE_CONTROL_SCRATCH_BYTES];
};

// Stands in for your motors and sensors.
static State apply(const State &state, float force)
{
    alignas(64) unsigned char scratch[CART_POLE_SIMULATE_SCRATCH_BYTES];
    State next;
    cart_pole_simulate(state.data(), &force, next.data(), scratch);
    return next;
}

int main()
{
    const float period = 0.02f, target = 1.0f;
    Controller controller;
    State state{0.0f, 0.1f, 0.0f, 0.0f};
    std::chrono::duration<double, std::micro> slowest{};

    std::puts("time,position,angle,speed,spin,force");
    for (int tick = 0; tick < 300; ++tick) {
        const auto start = Clock::now();
        float force;
        if (!controller.update(state, target, force)) return 1;
        slowest = std::max<decltype(slowest)>(slowest, Clock::now() - start);

        std::printf("%.2f,%g,%g,%g,%g,%g\n", tick * period, state[0], state[1], state[2], state[3],
                    force);
        state = apply(state, force);
    }
    std::fprintf(stderr, "The slowest update took %.0f microseconds.\n", slowest.count());
}
