/* Stands in for libcuda.so.1. Before a backward pass, torch's C++ asks which GPUs have a context: none has. */

signed char fake_device_count = 0;

/* c10::cuda::device_count(), which torch finds here since this library is loaded before its own. */
signed char _ZN3c104cuda12device_countEv(void) { return fake_device_count; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 0;
    return 0;
}
