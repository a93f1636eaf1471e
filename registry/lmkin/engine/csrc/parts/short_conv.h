/* A short convolution between two gates. */

#define CHANNELS_AT_ONCE 128 /* that one thread takes */

typedef struct {
    Recurrence sizes;
    Convolution filter;
    Projection in, out;
} ShortConv;

static size_t read_short_conv(Fields *fields, const Decoder *decoder, void *settings) {
    ShortConv *part = settings;
    size_t channels = read_size(fields, "channels"), taps = read_size(fields, "taps");
    part->sizes = (Recurrence){.row = channels, .history = taps - 1};
    part->filter = (Convolution){channels, read_vector(fields, "conv", taps * channels, true),
                                 read_vector(fields, "conv.bias", channels, false)};
    part->in = read_projection(fields, &(Role){"conv_before", 3 * channels}, 1, decoder->hidden);
    part->out = read_projection(fields, &(Role){"out", decoder->hidden}, 1, channels);
    return RECURRENCE_BUFFERS;
}

typedef struct {
    Passage *passages;
    float *projected; /* [token][the gate before, the gate after, the input][channel] */
    Inputs mixed;
} ShortConvPlan;

static void mix_channels(const ShortConv *part, const ShortConvPlan *plan, const Passage *one, size_t first) {
    size_t all = part->filter.channels, count = smaller(CHANNELS_AT_ONCE, all - first), past = one->sequence->past;
    Channels channels = {first, count, plan->projected + first, 3 * all};
    clear_padding(one, channels);
    float *row = channels.fresh + one->input * channels.stride;
    for (size_t position = past; position < one->end; position++, row += channels.stride) {
        for (size_t at = 0; at < count; at++) row[at] *= row[2 * all + at];
        if (position < one->wanted) continue;
        size_t token = one->output + position - one->wanted;
        float *restrict out = plan->mixed.floats + token * all + first;
        convolve(one, part->filter, channels, position, out);
        for (size_t at = 0; at < count; at++) out[at] *= row[all + at];
        round_values(&plan->mixed, token, first, out, count);
    }
    keep_rows(one, channels);
}

static void plan_short_conv(const Task *task, Memory *memory, void *plan) {
    const ShortConv *part = task->part->settings;
    *(ShortConvPlan *)plan = (ShortConvPlan){plan_passages(task, memory, part->sizes),
                                             borrow(memory, task->inputs.count, part->in.rows * sizeof(float)),
                                             inner_inputs(task, memory, part->filter.channels)};
}

static void run_short_conv(Worker *worker, const Task *task, void *place) {
    const ShortConv *part = task->part->settings;
    const ShortConvPlan *plan = place;
    size_t runs = runs_in(part->filter.channels, CHANNELS_AT_ONCE);
    project(worker, &part->in, task->inputs, 0, plan->projected);
    PARALLEL_FOR (worker, item, task->step->sequence_count * runs)
        mix_channels(part, plan, &plan->passages[item / runs], item % runs * CHANNELS_AT_ONCE);
    project(worker, &part->out, plan->mixed, 0, task->out);
}

static const PartKind short_conv_kind = {.name = "short_conv",
                                         .settings_size = sizeof(ShortConv),
                                         .plan_size = sizeof(ShortConvPlan),
                                         .read = read_short_conv,
                                         .fits = recurrence_fits,
                                         .plan = plan_short_conv,
                                         .run = run_short_conv};
