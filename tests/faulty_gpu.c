// A Vulkan driver that passes everything on to REAL_DRIVER, until FAULT names a way to fail.

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

typedef void *Lookup(void *, const char *);
// No call that is wrapped takes more than this, and each argument fits a register.
typedef int32_t Call(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

static Lookup *real_device_lookup;

static void *real(const char *name) { return dlsym(dlopen(REAL_DRIVER, RTLD_NOW), name); }

static int fails(const char *way) { return getenv("FAULT") && !strcmp(getenv("FAULT"), way); }

#define WRAP(name, when, error)                                                       \
    static Call *real_##name;                                                         \
    static int32_t name(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e) { \
        return (when) ? error : real_##name(a, b, c, d, e);                           \
    }

// The size is the third word of a VkMemoryAllocateInfo.
#define IS_LARGE(request) (((uint64_t *)request)[2] > 16 << 20)

WRAP(vkAllocateMemory, fails("memory") || (fails("much memory") && IS_LARGE(b)), OUT_OF_DEVICE_MEMORY)
WRAP(vkQueueSubmit, fails("submit"), DEVICE_LOST)
WRAP(vkWaitSemaphores, fails("wait"), DEVICE_LOST)
WRAP(vkGetSemaphoreCounterValue, fails("wait"), DEVICE_LOST)

#define OFFER(name)                        \
    if (found && !strcmp(wanted, #name)) { \
        real_##name = found;               \
        return name;                       \
    }

static void *device_lookup(void *device, const char *wanted) {
    void *found = real_device_lookup(device, wanted);
    OFFER(vkAllocateMemory)
    OFFER(vkQueueSubmit)
    OFFER(vkWaitSemaphores)
    OFFER(vkGetSemaphoreCounterValue)
    return found;
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *wanted) {
    if (fails("instance") && !strcmp(wanted, "vkCreateInstance")) return NULL;
    void *found = ((Lookup *)real("vk_icdGetInstanceProcAddr"))(instance, wanted);
    if (!found || strcmp(wanted, "vkGetDeviceProcAddr")) return found;
    real_device_lookup = found;
    return device_lookup;
}

int32_t vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((int32_t (*)(uint32_t *))real("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}
